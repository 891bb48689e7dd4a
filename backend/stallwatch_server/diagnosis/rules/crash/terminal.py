"""A job that was ended by the closing of its terminal: a stop, but one that nobody meant."""

from __future__ import annotations

from stallwatch._core.errors.catalog import BY_CAUSE
from stallwatch._core.findings import Finding
from stallwatch_server.snapshot import Process, Snapshot

_HUNG_UP = BY_CAUSE["hung_up"]


def _got_sighup(process: Process) -> bool:
    ending, testimony = process.ending, process.testimony
    words = (ending and (ending.stopped_by or ending.signal), testimony and testimony.signal)
    return "SIGHUP" in words


def closed_terminal(snapshot: Snapshot) -> Finding | None:
    """It names the terminal's host in words only: that machine is not at fault."""
    hosts = sorted({p.host for p in (*snapshot.launchers, *snapshot.ranks) if _got_sighup(p)})
    if not hosts:
        return None
    return Finding(
        kind="crash",
        cause=_HUNG_UP.cause,
        severity="critical",
        title=f"The job {_HUNG_UP.happened}",
        advice=_HUNG_UP.advice,
        evidence={"signal": "SIGHUP"} | ({"terminal_on": hosts[0]} if len(hosts) == 1 else {}),
    )
