"""What has become of an attempt, as far as its incidents are concerned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stallwatch._core.findings import Closing
from stallwatch_server.diagnosis.run_state import final_state, outcome, run_state
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.incident import Ended
from stallwatch_server.run_states import ENDED
from stallwatch_server.snapshot import Process, Snapshot

# A rank cannot see its own exit code, nor the signal that its handler turned into a clean exit.
WITNESS_WORD_S, LAUNCHER_WORD_S = 3.0, 8.0


@dataclass(frozen=True)
class Sequel:
    """The attempts after this one."""

    started_at: float = math.inf
    ran_at: float | None = None  # when one of them finished a step, or finished the job
    in_vain_at: float | None = None  # when the next one began, once it has ended without a step


def sequel_of(
    starts: list[float], ran_at: float | None, newest: Snapshot, now: float, thresholds: Thresholds
) -> Sequel:
    """From when each later attempt began, the first step of any, and the newest one."""
    has_ended = run_state(newest, False, now, thresholds) in ENDED
    if ran_at is None and has_ended and is_end_known(newest, now):
        end = end_of(newest, Sequel())
        ran_at = end.at if end.how == "finished" else None
        return Sequel(starts[0], ran_at, starts[0])
    return Sequel(starts[0], ran_at, starts[0] if len(starts) > 1 else None)


def end_of(snapshot: Snapshot, sequel: Sequel) -> Ended:
    """Of an attempt that is over."""
    # A launcher that went on to start the ranks again speaks of a later attempt.
    launchers = [p for p in snapshot.launchers if _ended_before(p, sequel.started_at)]
    ended = [*launchers, *(rank for rank in snapshot.unreplaced_ranks if rank.has_ended)]
    at = max((p.heard_at for p in snapshot.ranks or ended), default=0.0)
    asked_by = next((p.ending.stopped_by for p in ended if p.ending and p.ending.stopped_by), None)
    if asked_by == "on-hang":
        return Ended("killed", at)
    how: Closing = final_state(replace(snapshot, launchers=launchers))
    if how == "finished":  # a wrapper script exits with 0 whatever became of its ranks
        how = final_state(replace(snapshot, launchers=()))
    if how == "finished" and not launchers and len(ended) < max(len(snapshot.unreplaced_ranks), 1):
        how = "lost"
    signals = {_signal(process) for process in ended if outcome(process) == how} - {None}
    return Ended(how, at, asked_by or (signals.pop() if len(signals) == 1 else None))


def is_end_known(snapshot: Snapshot, now: float) -> bool:
    """Of an attempt that is over: whether no later word is likely to change how."""
    waits = [not launcher.has_ended for launcher in snapshot.launchers]
    if snapshot.superseded or (waits and not any(waits)):
        return True
    silent_s = now - max((rank.heard_at for rank in snapshot.ranks), default=0.0)
    return silent_s >= (LAUNCHER_WORD_S if waits else WITNESS_WORD_S)


def failed_start(latest: Snapshot, launchers: Sequence[Process]) -> Snapshot | None:
    """The run was started again after its latest attempt, and failed before any rank began."""
    ended_at = max((p.heard_at for p in (*latest.ranks, *latest.launchers)), default=math.inf)
    last = max(launchers, key=lambda launcher: launcher.started_at, default=None)
    if last is None or last.started_at <= ended_at or not last.has_ended:
        return None
    return Snapshot(0, [], [last]) if outcome(last) == "failed" else None


def _ended_before(launcher: Process, moment: float) -> bool:
    return launcher.has_ended and launcher.reported_at.get("ending", 0.0) < moment


def _signal(process: Process) -> str | None:
    ending, testimony = process.ending, process.testimony
    return (ending.signal if ending else None) or (testimony.signal if testimony else None)
