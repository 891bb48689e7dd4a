"""An incident's state machine. Every change to a finding, and every word about it, starts here.

    ongoing --- cleared, explained, ended, followed ---> closed
       |  ^                                                ^
     ended, but it stands; seen again in a live job     cleared
       v  |                                                |
       left behind ----------------------------------------+

A finding that is left behind is still ``open``: it explains its attempt's end, or nothing has
mended it. People get their closing message when it stops being ongoing, and never a second one.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from stallwatch._core.findings import SEVERITIES, Closing, Finding
from stallwatch_server.incident_wording import closing_event, lasted_s
from stallwatch_server.snapshot import Question

Phase = Literal["ongoing", "left behind", "closed"]
# A fault that was not seen in its job's last seconds had gone, though it was too early to say so.
CLEAR_AT_END_S = 10.0
LOSS_TOTAL, LOSS_RATE = "gpu_hours_lost", "gpu_hours_lost_per_hour"  # in the evidence
_MAX_UNSEEN_S = 10.0  # a longer gap between two looks was a pause, or the server was down


@dataclass(frozen=True)
class Seen:
    """Its rule describes it anew."""

    finding: Finding
    is_live: bool = True  # or else in what an ended attempt has left


@dataclass(frozen=True)
class Held:
    """Too little to describe, and too much to call it gone."""


@dataclass(frozen=True)
class Cleared:
    """Its rule sees nothing wrong. That must last for ``wait_s``."""

    wait_s: float = 0.0


@dataclass(frozen=True)
class Explained:
    by: str  # the other finding's title


@dataclass(frozen=True)
class Ended:
    """Its attempt is over, or its crash has been followed by another attempt."""

    how: Closing
    at: float
    signal: str | None = None
    stands: bool = False


Event = Seen | Held | Cleared | Explained | Ended


@dataclass(frozen=True)
class Change:
    finding: Finding
    alert: str | None = None  # opened, resolved or ended, where people should be told
    question: Question | None = None  # what to ask the ranks, to learn more about it


def phase_of(finding: Finding) -> Phase:
    if finding.state != "open":
        return "closed"
    return "ongoing" if finding.closed_as is None else "left behind"


def begin(seen: Finding, now: float) -> Change:
    began_at = seen.began_at or now - (seen.evidence.get("stalled_s") or 0.0)
    finding = replace(
        seen, id=os.urandom(6).hex(), began_at=min(began_at, now), opened_at=now, confirmed_at=now
    )
    return Change(finding, None if finding.severity == "info" else "opened")


def advance(finding: Finding, event: Event, now: float) -> Change | None:
    """None if the event changes nothing."""
    match phase_of(finding), event:
        case "ongoing", Seen(seen):
            return _described(finding, seen, now)
        case "ongoing", Held():
            return Change(replace(finding, confirmed_at=now, clear_since=None))
        case "ongoing", Cleared(wait_s):
            since = now if finding.clear_since is None else finding.clear_since
            if now - since >= wait_s:
                return _closed(finding, Ended("recovered", since), now)
            is_first = finding.clear_since is None
            return Change(replace(finding, clear_since=now)) if is_first else None
        case "ongoing", Explained(by):
            explained = replace(finding, evidence={**finding.evidence, "explained_by": by})
            return _closed(explained, Ended("explained", now), now)
        case "ongoing", Ended() as end:
            gone_at = finding.clear_since
            if gone_at is not None and not end.stands and end.at - gone_at >= CLEAR_AT_END_S:
                return _closed(finding, Ended("recovered", gone_at), now)
            return _closed(finding, end, now)
        case "left behind", Seen(seen, is_live=True):  # the attempt was not over after all
            change = _described(finding, seen, now)
            return replace(change, alert=None if change.finding.severity == "info" else "opened")
        case "left behind", Seen(seen):
            described = _described(finding, seen, finding.confirmed_at).finding
            signal = finding.evidence.get("ended_by")
            end = Ended(finding.closed_as or "ended", finding.closed_at or now, signal, stands=True)
            return replace(_closed(described, end, now), alert=None)
        case "left behind", Cleared():
            return Change(replace(finding, state="resolved", resolved_at=now))
    return None


def take_over(symptom: Finding, cause: Finding, now: float) -> Change:
    """The incident goes on as its cause, so those who know of it hear nothing more."""
    return _described(symptom, cause, now)


def _described(known: Finding, seen: Finding, now: float) -> Change:
    finding = replace(
        seen,
        id=known.id,
        began_at=known.began_at,
        opened_at=known.opened_at,
        confirmed_at=now,
        # It never falls: people who were told are owed a closing, and no second opening.
        severity=max(known.severity, seen.severity, key=SEVERITIES.index),
        evidence=_carry_over(known.evidence, seen.evidence, now - known.confirmed_at),
    )
    # A warning that turns critical is news to the routes that take only critical findings.
    return Change(_timed(finding, now), "opened" if finding.severity != known.severity else None)


def _closed(finding: Finding, end: Ended, now: float) -> Change:
    evidence = {**finding.evidence, **({"ended_by": end.signal} if end.signal else {})}
    closed = replace(finding, closed_as=end.how, closed_at=end.at, evidence=evidence)
    if not end.stands:
        closed = replace(closed, state="resolved", resolved_at=now)
        if closed.outlasted_attempt and finding.kind != "crash":
            evidence["ended_with_attempt"] = True
    return Change(_timed(closed, now), None if closed.severity == "info" else closing_event(closed))


def _timed(finding: Finding, now: float) -> Finding:
    """A stall's length in the evidence is the incident's one duration."""
    if "stalled_s" not in finding.evidence or finding.began_at is None:
        return finding
    stalled_s = round(lasted_s(finding, now), 1)
    return replace(finding, evidence={**finding.evidence, "stalled_s": stalled_s})


def _carry_over(before: dict[str, Any], now: dict[str, Any], elapsed_s: float) -> dict[str, Any]:
    """A rule sees only its window, so the total grows here, from one look to the next."""
    if LOSS_RATE not in now or LOSS_TOTAL not in before:
        return now
    added = now[LOSS_RATE] * min(max(elapsed_s, 0.0), _MAX_UNSEEN_S) / 3600
    return {**now, LOSS_TOTAL: before[LOSS_TOTAL] + added}
