"""What is said of a run whose token was revoked, in place of a guess about its machines."""

TITLE = "No longer monitored: the job's token was revoked"
ADVICE = (
    "The job itself is not harmed, and keeps what it measures on its own disks. Make a new token "
    "with `stallwatch token create --role ingest`, and put it in STALLWATCH_TOKEN. Then "
    "`stallwatch sync` on the job's machines uploads the rest, and a restarted job reports again."
)
