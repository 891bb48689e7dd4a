"""The tables. A change here needs a migration in ``migrations/versions``.

Times are seconds since 1970 on the server's clock.
"""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch_server.hour_parts import PARTS

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)
# SQLite numbers rows only in a column whose type is exactly INTEGER.
Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _key() -> sa.Column[int]:
    return sa.Column("key", Key, primary_key=True)


def _parent(
    name: str, table: str, *, primary_key: bool = False, index: bool = False, nullable: bool = False
) -> sa.Column[int]:
    target = sa.ForeignKey(f"{table}.key", ondelete="CASCADE")
    return sa.Column(name, Key, target, primary_key=primary_key, index=index, nullable=nullable)


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, default=False)


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, default=0)


runs = sa.Table(
    "runs",
    metadata,
    _key(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("owner", sa.Text),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("steps", sa.BigInteger, nullable=False),
    sa.Column("started_at", sa.Double, nullable=False),
    sa.Column("heard_at", sa.Double, nullable=False),
    # While true, the judge looks at the run.
    sa.Column("watched", sa.Boolean, nullable=False, index=True),
    # These three are passed on to the run's agents with every acknowledgement.
    sa.Column("stack_requests", sa.Integer, nullable=False),
    sa.Column("hang_verdict", sa.JSON(none_as_null=True)),
    sa.Column("faults", sa.Integer, nullable=False, server_default="0"),
    sa.Column("failing_rules", sa.JSON, nullable=False, server_default="[]"),  # their names
    # When a report last came of a rank that stands still, and one that may bring an alarm.
    sa.Column("stalled_at", sa.Double, nullable=False, server_default="0"),
    sa.Column("news_at", sa.Double, nullable=False, server_default="0"),
    _flag("muted"),
    _flag("silence_reported"),  # people were told that the run is out of contact
    sa.Column("token_revoked_at", sa.Double),  # while it was live; a job that reports clears it
    _count("verdicts"),  # rises with each, and with a restart or deletion: older ones are dropped
    sa.Column("tags", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("note", sa.Text, nullable=False, server_default=""),
    # Until it is purged. Queries across runs leave it out through ``records.runs.in_projects``.
    sa.Column("deleted_at", sa.Double),
    sqlite_autoincrement=True,
)

# The ids of deleted runs and of their processes, so that their jobs cannot bring them back.
tombstones = sa.Table(
    "tombstones",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),  # run or process
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("deleted_at", sa.Double, nullable=False),
)

# The provisional ids of nodes that turned out to be part of another run.
run_aliases = sa.Table(
    "run_aliases",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _parent("run_key", "runs", index=True),
)

attempts = sa.Table(
    "attempts",
    metadata,
    _key(),
    _parent("run_key", "runs", index=True),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("started_at", sa.Double, nullable=False),
    sa.Column("steps", sa.BigInteger, nullable=False),
    sa.Column("watched", sa.Boolean, nullable=False),
    sa.Column("first_step_at", sa.Double),  # when its first step ended
    sqlite_autoincrement=True,
)

processes = sa.Table(
    "processes",
    metadata,
    _key(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _parent("run_key", "runs", index=True),
    _parent("attempt_key", "attempts", nullable=True),  # a launcher has none
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("rank", sa.Integer, nullable=False),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("pid", sa.Integer, nullable=False),
    sa.Column("node", sa.Text),
    sa.Column("cohort", sa.Text),
    # When the process's own clock read zero. Its host's wall clock is never used.
    sa.Column("origin_at", sa.Double, nullable=False),
    sa.Column("acked_seq", sa.BigInteger, nullable=False),
    sa.Column("acked_at_s", sa.Double, nullable=False, default=0),  # that batch's own time
    _count("lost_batches"),  # numbers that the process skipped, because its spool overflowed
    sa.Column("heard_at", sa.Double, nullable=False),
    sa.Column("token_key", sa.BigInteger),  # that of its latest hello; none without sign-in
    # Rises with each of its reports but the status, so that readers can keep what they decoded.
    sa.Column("editions", sa.BigInteger, nullable=False, server_default="0"),
    sa.Index(None, "attempt_key", "rank"),
    sa.Index(None, "attempt_key", "node"),
    sqlite_autoincrement=True,
)

# The latest report of each kind from each process, in its wire encoding.
reports = sa.Table(
    "reports",
    metadata,
    _parent("process_key", "processes", primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("at_s", sa.Double, nullable=False),
    sa.Column("received_at", sa.Double, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
)

requests = sa.Table(
    "requests",
    metadata,
    _key(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _parent("attempt_key", "attempts", index=True),
    sa.Column("attempt", sa.Integer, nullable=False),  # its number within the run
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("ranks", sa.JSON(none_as_null=True)),  # null for all
    sa.Column("steps", sa.Integer, nullable=False),
    sa.Column("before_step", sa.BigInteger),
    sa.Column("purpose", sa.Text),
    sa.Column("made_at", sa.Double, nullable=False, index=True),
    sqlite_autoincrement=True,
)

artifacts = sa.Table(
    "artifacts",
    metadata,
    _parent("request_key", "requests", primary_key=True),
    sa.Column("rank", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("body", sa.LargeBinary, nullable=False),  # in its wire encoding
)

# What ranks printed. One row stands for all of an attempt's that printed the same at that time.
output_lines = sa.Table(
    "output_lines",
    metadata,
    _key(),
    _parent("attempt_key", "attempts"),
    sa.Column("at_us", sa.BigInteger, nullable=False),  # when the first of them printed it
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("is_stderr", sa.Boolean, nullable=False),
    sa.Column("left_out", sa.BigInteger, nullable=False),  # lines, for which this row stands in
    sa.Column("digest", sa.BigInteger, nullable=False),  # of those three
    sa.Column("printers", sa.LargeBinary, nullable=False),  # their processes' keys, and their times
    sa.Column("only_printer", sa.BigInteger),  # null if there are several
    sa.Index(None, "attempt_key", "at_us"),
    sa.Index(None, "attempt_key", "digest", "at_us"),
)

output_totals = sa.Table(
    "output_totals",
    metadata,
    _parent("attempt_key", "attempts", primary_key=True),
    sa.Column("stored_bytes", sa.BigInteger, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),  # the latest line
    sa.Column("removed_to_us", sa.BigInteger),  # the lines up to this time are gone
)

series = sa.Table(
    "series",
    metadata,
    _key(),
    _parent("attempt_key", "attempts"),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("axis", sa.Text, nullable=False),  # x is a step, or a time in milliseconds
    sa.Column("columns", sa.JSON, nullable=False),  # only grows; chunks refer to positions in it
    # These three describe what has been folded into the rollups.
    sa.Column("x_first", sa.BigInteger),
    sa.Column("x_last", sa.BigInteger),
    _count("stored_bytes"),
    # Retention has removed raw rows below this x, and the rollups narrower than this width.
    _count("raw_from"),
    _count("finest_width"),
    sa.UniqueConstraint("attempt_key", "kind"),
    sqlite_autoincrement=True,
)

lanes = sa.Table(
    "lanes",
    metadata,
    _parent("series_key", "series", primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.UniqueConstraint("series_key", "name"),
)

chunks = sa.Table(
    "chunks",
    metadata,
    _key(),
    _parent("series_key", "series"),
    sa.Column("x_first", sa.BigInteger, nullable=False),
    sa.Column("x_last", sa.BigInteger, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index(None, "series_key", "x_first"),
    sqlite_autoincrement=True,
)

# Rows that are not yet in chunks.
parcels = sa.Table(
    "parcels",
    metadata,
    _key(),
    _parent("attempt_key", "attempts", index=True),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sqlite_autoincrement=True,
)

# Chunks that are not yet counted in the rollups.
unfolded_chunks = sa.Table(
    "unfolded_chunks", metadata, _parent("chunk_key", "chunks", primary_key=True)
)

rollups = sa.Table(
    "rollups",
    metadata,
    _parent("series_key", "series", primary_key=True),
    sa.Column("width", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("column", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("bucket", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

findings = sa.Table(
    "findings",
    metadata,
    _key(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _parent("run_key", "runs", index=True),
    _parent("attempt_key", "attempts", index=True, nullable=True),
    sa.Column("rule", sa.Text, nullable=False),
    sa.Column("incident", sa.Text, nullable=False),  # tells one rule's open findings apart
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("cause", sa.Text),
    sa.Column("severity", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("advice", sa.Text, nullable=False),
    sa.Column("evidence", sa.JSON, nullable=False),
    sa.Column("suspects", sa.JSON, nullable=False),
    sa.Column("location", sa.JSON(none_as_null=True)),
    sa.Column("opened_at", sa.Double, nullable=False),
    sa.Column("confirmed_at", sa.Double, nullable=False),  # when its rule last saw it
    sa.Column("resolved_at", sa.Double),
    sa.Column("began_at", sa.Double),
    sa.Column("clear_since", sa.Double),
    sa.Column("closed_at", sa.Double),
    sa.Column("closed_as", sa.Text),
    sa.Column("acknowledged_at", sa.Double),
    sa.Column("acknowledged_by", sa.Text),
    _flag("muted"),
    sa.Column("loop_id", sa.Text),  # of the restart loop that stands for it in lists and alerts
    sa.Index(None, "run_key", "state"),
    sqlite_autoincrement=True,
)

# Device-seconds by part. Retention leaves them alone.
hours = sa.Table(
    "hours",
    metadata,
    _parent("attempt_key", "attempts", primary_key=True),
    sa.Column("hour", sa.Integer, primary_key=True, autoincrement=False, index=True),  # since 1970
    _parent("run_key", "runs", index=True),
    sa.Column("on_gpus", sa.Boolean, nullable=False),  # or else a device is a rank
    *(sa.Column(part, sa.Double, nullable=False) for part in PARTS),
)

# Each GPU as a project's runs last reported it.
gpus = sa.Table(
    "gpus",
    metadata,
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("index", sa.BigInteger, nullable=False),
    sa.Column("name", sa.Text),
    sa.Column("memory_total_mib", sa.Double),
    _flag("lost"),
    _flag("simulated"),
    sa.Column("seen_at", sa.Double, nullable=False),
)

gpu_sightings = sa.Table(
    "gpu_sightings",
    metadata,
    _parent("attempt_key", "attempts", primary_key=True),
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("used_at", sa.Double, nullable=False),  # 0 if the attempt only reported it
    sa.Index(None, "uuid", "project", "used_at"),
)

# These outlast their runs.
gpu_faults = sa.Table(
    "gpu_faults",
    metadata,
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),  # an Xid or a count
    sa.Column("source", sa.Text, primary_key=True),  # equal each time that it is read
    sa.Column("at", sa.Double, nullable=False),
    # Only of a run that used the GPU.
    sa.Column("run_key", Key, sa.ForeignKey("runs.key", ondelete="SET NULL"), index=True),
)

gpu_findings = sa.Table(
    "gpu_findings",
    metadata,
    _parent("finding_key", "findings", primary_key=True),
    sa.Column("uuid", sa.Text, primary_key=True),
    _flag("is_doubt"),  # it speaks against the GPU, and does not merely name it
)

# Somebody has dealt with a GPU's troubles up to the time `until`.
gpu_reviews = sa.Table(
    "gpu_reviews",
    metadata,
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("until", sa.Double, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("by", sa.Text),
)

# A row counts only while none of the host's GPUs has been seen since.
retired_hosts = sa.Table(
    "retired_hosts",
    metadata,
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("by", sa.Text),
)

# How each run stood when its GPUs were last recorded.
surveyed_runs = sa.Table(
    "surveyed_runs",
    metadata,
    _parent("run_key", "runs", primary_key=True),
    sa.Column("heard_at", sa.Double, nullable=False),
    sa.Column("verdicts", sa.BigInteger, nullable=False),
    sa.Column("surveyed_at", sa.Double, nullable=False),
    sa.Column("attempts", sa.JSON, nullable=False),  # by key, a text that changes when each does
)

# How each run stood when its hours were counted.
counted_runs = sa.Table(
    "counted_runs",
    metadata,
    _parent("run_key", "runs", primary_key=True),
    sa.Column("heard_at", sa.Double, nullable=False),
    sa.Column("verdicts", sa.BigInteger, nullable=False),
    sa.Column("counted_at", sa.Double, nullable=False),
    sa.Column("attempts", sa.JSON, nullable=False),  # where each resumed, and what it repeated
)

# The outbox. A row is written with the change that it reports, in the state `new`; routing
# replaces it with a `waiting` row for each destination, which ends as `sent`, `failed` or `muted`.
alerts = sa.Table(
    "alerts",
    metadata,
    _key(),
    _parent("run_key", "runs", index=True, nullable=True),  # none if it is about a server
    _parent("finding_key", "findings", index=True, nullable=True),  # none for lost contact
    sa.Column("event", sa.Text, nullable=False),
    sa.Column("destination", sa.Text),  # a route's name, never its secret URL
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("tried_at", sa.Double),
    sa.Column("error", sa.Text),
    sa.Column("server", sa.Text),
    sa.Column("detail", sa.Text),  # of what is wrong with that server, or why a run is silent
    sa.Column("requeued_at", sa.Double),  # after it had failed
    sa.Column("thread", sa.Text, index=True),  # in Slack: the channel's id, a space and the `ts`
    sa.Column("shown", sa.Text),  # if it began that thread, a digest of what its message says
    sa.Column("shown_at", sa.Double),
    sa.Index(None, "state", "destination", "tried_at"),
    sqlite_autoincrement=True,
)

destinations = sa.Table(
    "destinations",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("free_at", sa.Double, nullable=False),  # the receiver needs a rest until then
    _count("failures"),  # in a row
    sa.Column("claimed_until", sa.Double),  # by the server that is sending
    sa.Column("error", sa.Text),  # of the latest try
)

# The servers that share this database.
servers = sa.Table(
    "servers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("seen_at", sa.Double, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    _key(),
    sa.Column("digest", sa.Text, nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("projects", sa.JSON(none_as_null=True)),  # null for all
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
    sqlite_autoincrement=True,
)

# What browsers hold in place of a token.
sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    _parent("token_key", "tokens", index=True),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# Hidden, but not yet purged.
DELETED_ATTEMPTS = sa.select(attempts.c.key).join(runs).where(runs.c.deleted_at.is_not(None))
