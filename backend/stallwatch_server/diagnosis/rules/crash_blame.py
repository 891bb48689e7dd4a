"""Which of an attempt's deaths came first, and which only followed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch._errors.failure import Failure
from stallwatch._errors.table import EARLY_EXIT, EXCEPTION, EXIT_CODE, TERMINATED, VANISHED
from stallwatch_server.diagnosis.rules.crash_deaths import Death, launcher_deaths
from stallwatch_server.snapshot import FRESH_S, Snapshot

TOGETHER_S = 5.0  # nearer than this, the order of two hosts' reports means nothing
# How long better evidence gets to arrive.
_SIGNAL_WAIT_S = 1.5  # for word that the job was stopped on purpose
_OUTPUT_WAIT_S = 4.0  # for the launcher's stderr
_CULPRIT_WAIT_S = 6.0  # for the rank that the victims died of
LONGEST_WAIT_S = max(_SIGNAL_WAIT_S, _OUTPUT_WAIT_S, _CULPRIT_WAIT_S)


@dataclass(frozen=True)
class Blame:
    first: Death
    culprits: Sequence[Death]  # empty where the evidence cannot tell
    wait_s: float = 0.0


def blame(snapshot: Snapshot, deaths: list[Death], now: float) -> Blame | None:
    """None where nothing has failed."""
    victims = [d for d in deaths if d.failure.kind.role == "victim" or d.failure.may_be_victim]
    stops = [d for d in deaths if d.failure.kind.role == "stop"]
    onset = min((d.at for d in (*victims, *stops)), default=now)
    causes = [
        death
        for death in deaths
        if death.failure.kind.role in ("cause", "either")
        and death.failure.kind not in (EARLY_EXIT, VANISHED)
        and not death.failure.may_be_victim
        # A launcher kills the ranks that outlast its grace period.
        and (_has_own_error(death.failure) or death.at <= onset + TOGETHER_S)
    ]
    if causes:
        return _among_causes(snapshot, causes)
    timeouts = [d for d in victims if d.failure.kind.cause != "peer_gone"]
    if timeouts:
        return Blame(min(timeouts, key=lambda d: d.at), [], _wait_s(snapshot, _CULPRIT_WAIT_S))
    if victims:
        return _among_the_absent(snapshot, deaths, victims[0], now)
    if any(not stop.told_to_end for stop in stops):
        return None
    commands = [d for d in launcher_deaths(snapshot) if d.failure.kind.role != "stop"]
    if not commands:
        return None
    first = min(commands, key=lambda death: death.failure.kind.role != "cause")
    only = snapshot.ranks[0] if snapshot.world_size == 1 and snapshot.ranks else None
    if only and only.ending is None:  # it died with its command
        failure = dataclasses.replace(first.failure, rank=only.rank)
        first = dataclasses.replace(first, failure=failure, process=only)
    return Blame(first, [first] if first.failure.kind.role == "cause" else [])


def unexplained_failure(snapshot: Snapshot, deaths: list[Death]) -> Blame:
    """For a job that has failed although no process had an error: every failure gets a finding."""
    unbidden = [death for death in deaths if not death.told_to_end]
    commands = list(launcher_deaths(snapshot))
    stops = [d for d in unbidden if d.failure.kind.role == "stop"]
    if stops := stops or [d for d in commands if d.failure.kind.role == "stop"]:
        ended = [
            dataclasses.replace(stop, failure=dataclasses.replace(stop.failure, kind=TERMINATED))
            for stop in sorted(stops, key=lambda death: death.at)
        ]
        # Of several, all but one may have been stopped by a launcher that does not say so.
        return Blame(ended[0], ended if len(ended) == 1 else [], _SIGNAL_WAIT_S)
    gone = [death for death in unbidden if death.failure.kind is VANISHED]
    last = max((*snapshot.ranks, *snapshot.launchers), key=lambda process: process.heard_at)
    first = next(iter(gone), Death(Failure(VANISHED), last.heard_at, last.host))
    return Blame(first, gone if len(gone) == 1 else [], _CULPRIT_WAIT_S)


def _has_own_error(failure: Failure) -> bool:
    return failure.kind is not EXIT_CODE and failure.kind.cause != "killed"


def _wait_s(snapshot: Snapshot, longest_s: float) -> float:
    all_said = snapshot.launchers and all(p.has_ended for p in snapshot.launchers)
    return min(longest_s, _SIGNAL_WAIT_S) if all_said else longest_s


def _strength(death: Death, others: list[Death]) -> int:
    """A launcher answers an error with SIGKILL; a rank rarely answers a kill with a new error."""
    failure = death.failure
    if failure.kind is EXIT_CODE:
        return 0
    if failure.kind is EXCEPTION:  # except from a handler for the launcher's SIGTERM
        signalled = (o for o in others if o.failure.signal and o.host == death.host)
        return 1 if any(o.at <= death.at or death.told_to_end for o in signalled) else 4
    return {"killed": 2, "unhandled_signal": 2, "fatal_signal": 3}.get(failure.kind.cause, 5)


def _likeness(failure: Failure) -> tuple[object, ...]:
    unknown = (failure.type, failure.place) if failure.kind is EXCEPTION else ()
    return failure.kind.cause, failure.exit_code if failure.kind is EXIT_CODE else None, *unknown


def _among_causes(snapshot: Snapshot, causes: list[Death]) -> Blame:
    onset = min(death.at for death in causes)
    early = [death for death in causes if death.at <= onset + TOGETHER_S]
    signalled = [death for death in early if death.failure.signal]
    first = max(early, key=lambda death: (_strength(death, signalled), -death.at))
    failure = first.failure
    alike = [death for death in early if _likeness(death.failure) == _likeness(failure)]
    if failure.kind.cause == "killed" or not failure.type:
        alike = [death for death in alike if not death.told_to_end] or alike
    # Ranks that catch their errors and exit all look the same, and output may not say whose it is.
    is_hearsay = failure.exit_code is not None and len(alike) > 1 and snapshot.world_size > 1
    wait_s = 0.0 if failure.type and failure.kind is not EXCEPTION else _SIGNAL_WAIT_S
    if failure.kind is EXIT_CODE or failure.signal == "SIGABRT":
        wait_s = _wait_s(snapshot, _OUTPUT_WAIT_S)
    return Blame(first, [] if is_hearsay or failure.kind.role == "either" else alike, wait_s)


def _among_the_absent(
    snapshot: Snapshot, deaths: list[Death], victim: Death, now: float
) -> Blame | None:
    """Some ranks lost a peer, and none has owned up to an error."""
    wait_s = _wait_s(snapshot, _CULPRIT_WAIT_S)
    unbidden = [death for death in deaths if not death.told_to_end]
    left = [d for d in deaths if d.failure.kind is EARLY_EXIT]
    left = [d for d in left if d in unbidden] or (left if len(left) == 1 else [])
    if left and not any(d.failure.kind.role == "stop" and d.at < left[0].at for d in unbidden):
        return Blame(left[0], left, wait_s)
    if any(death.failure.kind.role == "stop" for death in unbidden):
        return None
    accounted_for = {death.failure.rank for death in deaths}
    gone = [death for death in unbidden if death.failure.kind is VANISHED] + [
        Death(Failure(VANISHED, rank=rank.rank), rank.heard_at, rank.host, rank)
        for rank in snapshot.ranks
        if rank.rank not in accounted_for and now - rank.heard_at > FRESH_S
    ]
    speaking_hosts = {d.host for d in deaths if d.failure.kind is not VANISHED}
    gone = [death for death in gone if death.host not in speaking_hosts] or gone
    # Of several beside a victim, all but one may have been ended by the launcher.
    if len(gone) == 1 or (gone and gone[0].host not in speaking_hosts):
        return Blame(gone[0], gone, wait_s)
    return Blame(victim, [], _CULPRIT_WAIT_S)
