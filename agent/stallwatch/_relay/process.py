"""Starts the relay. It runs as a bare script, so that nothing of the job's is loaded into it."""

import json
import os
import signal
import sys

if __name__ == "__main__":
    # Slurm signals every process of a step. This one ends only when its ranks have.
    for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGTERM", "SIGTSTP"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    # Forked once more, so that a job which waits for its children does not find this one.
    if os.fork() == 0:
        orders = json.load(sys.stdin)
        sys.path += orders["path"]
        from stallwatch._relay.relay import serve

        serve(int(sys.argv[1]), orders["settings"])
    os._exit(0)
