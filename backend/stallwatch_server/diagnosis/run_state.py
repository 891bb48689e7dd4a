"""A run's state, from its latest attempt."""

from __future__ import annotations

from stallwatch._core.errors.exits import STOPPED_CODES, STOPPING_SIGNALS
from stallwatch._core.errors.tracebacks import failure_of
from stallwatch._core.wire import SUSPENDED
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.run_states import Outcome, RunState
from stallwatch_server.snapshot import FRESH_S, Process, Snapshot

GIVE_UP_S = 3600.0  # on a run out of contact; any message brings it back
SILENCE_FACTOR = 4  # people are told after this many times the silence that makes a run no_contact


def silence_limit_s(thresholds: Thresholds) -> float:
    return min(SILENCE_FACTOR * thresholds.no_contact_after, GIVE_UP_S)


def outcome(process: Process) -> Outcome:
    ending, testimony = process.ending, process.testimony
    signal = (ending and ending.signal) or (testimony and testimony.signal)
    exit_code = (ending and ending.exit_code) or (testimony and testimony.exit_code)
    error = ending and ending.error
    if ending and ending.stopped_by:
        return "failed" if ending.stopped_by == "on-hang" else "stopped"
    if process.was_released:
        return "finished"
    if signal in STOPPING_SIGNALS or (error and error.type == "KeyboardInterrupt"):
        return "stopped"
    if signal or exit_code or error:
        return "failed"
    return "finished" if ending or (testimony and testimony.exit_code == 0) else "failed"


def is_over(snapshot: Snapshot, now: float, thresholds: Thresholds) -> bool:
    """Whether the attempt has ended, as opposed to merely being out of contact."""
    live = [rank for rank in snapshot.ranks if not rank.has_ended]
    if any(rank.is_fresh("status", now) or rank.is_fresh("testimony", now) for rank in live):
        # The last status of a killed rank is fresh for a moment yet.
        ended_at = [launcher.received_at.get("ending") for launcher in snapshot.launchers]
        last_heard = max(rank.heard_at for rank in live)
        return bool(ended_at) and all(at is not None and at >= last_heard for at in ended_at)
    if snapshot.superseded or (snapshot.ranks and not live):
        return True
    if any(launcher.has_ended for launcher in snapshot.launchers):
        return not _in_contact([p for p in snapshot.launchers if not p.has_ended], now, thresholds)
    return (
        len(live) < len(snapshot.ranks)
        and not _in_contact([*live, *snapshot.launchers], now, thresholds)
        and any(outcome(rank) != "finished" for rank in snapshot.ranks if rank.has_ended)
    )


def is_suspended(snapshot: Snapshot, now: float) -> bool:
    """As a whole. A scheduler suspends the witnesses too, so their last word stands for a while."""
    live = [rank for rank in snapshot.ranks if not rank.has_ended]
    if not live or now - max(rank.heard_at for rank in live) > GIVE_UP_S:
        return False
    return all(rank.condition == "suspended" or _fell_silent_as_warned(rank, now) for rank in live)


def _fell_silent_as_warned(rank: Process, now: float) -> bool:
    """Slurm sends SIGTSTP two seconds before SIGSTOP, and a rank may go on in between."""
    if rank.testimony is None or rank.testimony.condition != SUSPENDED:
        return False
    went_on_s = rank.reported_at.get("status", 0) - rank.reported_at["testimony"]
    return went_on_s < FRESH_S and not rank.is_fresh("status", now)


def _in_contact(processes: list[Process], now: float, thresholds: Thresholds) -> bool:
    return any(now - process.heard_at <= thresholds.no_contact_after for process in processes)


def run_state(snapshot: Snapshot, hung: bool, now: float, thresholds: Thresholds) -> RunState:
    launchers = [launcher for launcher in snapshot.launchers if not launcher.has_ended]
    if not is_over(snapshot, now, thresholds):
        reporting = [rank for rank in snapshot.ranks if not rank.has_ended] or launchers
        if not _in_contact(reporting, now, thresholds) and not is_suspended(snapshot, now):
            # With no rank, there is no witness to tell of a launcher that was killed.
            is_gone = not snapshot.ranks and any(p.has_disconnected for p in launchers)
            return "stopped" if is_gone else "no_contact"
        return "hung" if hung else "running"
    if _in_contact(launchers, now, thresholds):
        return "running"  # the command goes on, and may start the ranks again
    return final_state(snapshot)


def final_state(snapshot: Snapshot) -> Outcome:
    """Of an attempt that is over. A launcher knows the command's own verdict."""
    launchers = [launcher for launcher in snapshot.launchers if launcher.has_ended]
    ended = launchers or [rank for rank in snapshot.unreplaced_ranks if rank.has_ended]
    if any(p.ending and p.ending.stopped_by and outcome(p) == "stopped" for p in ended):
        return "stopped"
    outcomes = [outcome(p) for p in ended] if launchers else _outcomes_without_launcher(ended)
    if "failed" in outcomes:
        return "failed"
    return "stopped" if "stopped" in outcomes else "finished"


def _outcomes_without_launcher(ranks: list[Process]) -> list[Outcome]:
    """Nobody saw a scheduler's signal, so a handler's exit code has to stand for it."""
    outcomes: list[Outcome] = []
    for rank in ranks:
        codes = {word.exit_code for word in (rank.ending, rank.testimony) if word}
        outcomes.append(outcome(rank) if codes.isdisjoint(STOPPED_CODES) else "stopped")
    if "stopped" not in outcomes:
        return outcomes
    return [state for rank, state in zip(ranks, outcomes, strict=True) if not _lost_a_peer(rank)]


def _lost_a_peer(rank: Process) -> bool:
    error = rank.ending.error if rank.ending else None
    return error is not None and failure_of(error, rank.rank).kind.cause == "peer_gone"
