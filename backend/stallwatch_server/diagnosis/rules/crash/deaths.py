"""How each process of an attempt ended, from its own word, its witness's and its launcher's."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator

from stallwatch._core.errors.blame import Death, JobEnd
from stallwatch._core.errors.catalog import BY_CAUSE, EARLY_EXIT, EXIT_CODE, VANISHED
from stallwatch._core.errors.exits import Exit, signal_name
from stallwatch._core.errors.failure import Failure
from stallwatch._core.errors.lines import plain
from stallwatch._core.errors.log import Log, PrintedError
from stallwatch._core.errors.tracebacks import failure_of
from stallwatch._core.errors.watchdog import WatchdogLines
from stallwatch._core.stacks import working_threads
from stallwatch_server.snapshot import Process, Snapshot

_SHELL_SIGNAL_BASE = 128  # a shell's exit code for a child that died of a signal
_SHELL_SIGNALS = range(1, 16)
_QUOTE_S = 1.0  # an actor's exception came at least this long before the driver's end
# As Ray quotes an actor's exception to whoever asks for the result; the last is where it arose.
_RAISED_IN_ACTOR = re.compile(r"ray::\S+\(\) \(pid=(\d{1,9}), ip=")


@functools.lru_cache(maxsize=256)
def _read(stderr_tail: str) -> tuple[Log, list[PrintedError]]:
    log = Log(stderr_tail)
    return log, log.printed()


def _output(launcher: Process) -> tuple[Log, list[PrintedError]]:
    return _read((launcher.ending and launcher.ending.stderr_tail) or "")


def watchdog_lines(snapshot: Snapshot) -> WatchdogLines:
    """From the output of all hosts."""
    tails = (p.ending.stderr_tail or "" for p in snapshot.launchers if p.ending)
    return _read("\n".join(tails))[0].watchdog


def was_stopped(snapshot: Snapshot) -> bool:
    return any(p.ending and p.ending.stopped_by for p in (*snapshot.launchers, *snapshot.ranks))


def job_end(snapshot: Snapshot, now: float) -> JobEnd:
    only = snapshot.ranks[0] if snapshot.world_size == 1 and snapshot.ranks else None
    launchers = snapshot.launchers
    return JobEnd(
        _rank_deaths(snapshot),
        world_size=snapshot.world_size,
        silent=[
            Death(Failure(VANISHED, rank=rank.rank), rank.heard_at, rank.host)
            for rank in snapshot.ranks
            if now - rank.heard_at > rank.fresh_s
        ],
        commands=list(_launcher_deaths(snapshot)),
        launchers_have_ended=bool(launchers) and all(p.has_ended for p in launchers),
        lone_rank=only.rank if only and not (only.ending or only.facts.is_ray_worker) else None,
    )


def _rank_deaths(snapshot: Snapshot) -> list[Death]:
    """Of every rank known to have ended, well or badly."""
    launchers = {launcher.host: launcher for launcher in snapshot.launchers}
    exits = {
        (launcher.host, ended.pid or ("rank", ended.rank)): ended
        for launcher in snapshot.launchers
        for ended in _output(launcher)[0].exits.all
    }
    deaths, quoted = [], _raised_in_actors(snapshot)
    for rank in snapshot.ranks:
        listed = exits.get((rank.host, rank.pid))
        if not snapshot.has_roles:  # else the output does not say of which world
            listed = listed or exits.get((rank.host, ("rank", rank.rank)))
        if rank.rank in quoted:
            deaths.append(quoted[rank.rank])
        elif rank.was_released:
            kind = EARLY_EXIT if rank.ending else BY_CAUSE["stopped"]
            deaths.append(Death(Failure(kind, rank=rank.rank), rank.heard_at, rank.host, True))
        elif listed or rank.has_ended:
            deaths.append(_death_of(rank, listed, launchers.get(rank.host)))
    return [*deaths, *_unreported(snapshot)]


def _raised_in_actors(snapshot: Snapshot) -> dict[int, Death]:
    """By rank. An actor outlives an exception, which is a crash only if the driver dies of it."""
    found = {}
    for driver in (*snapshot.launchers, *snapshot.ranks):
        if driver.ending is None:
            continue
        said = driver.ending.error.message if driver.ending.error else _last_error(driver)
        if not (quotes := list(_RAISED_IN_ACTOR.finditer(plain(said)))):
            continue
        last = quotes[-1]
        actors = [r for r in snapshot.ranks if r.facts.is_ray_worker and r.pid == int(last[1])]
        errors = [e.failure for e in _read(last.string[last.end() :])[1] if e.failure.frames]
        if len(actors) == 1 and errors and not (actors[0].ending and actors[0].ending.error):
            failure = dataclasses.replace(errors[0], rank=actors[0].rank)
            at = min(process.heard_at for process in (driver, *actors)) - _QUOTE_S
            found[actors[0].rank] = Death(failure, at, actors[0].host)
    return found


def _last_error(launcher: Process) -> str:
    tail = (launcher.ending and launcher.ending.stderr_tail) or ""
    return tail.rpartition("\nTraceback (most recent call last)")[2]


def _death_of(rank: Process, listed: Exit | None, launcher: Process | None) -> Death:
    log, printed = _output(launcher or Process())
    at = rank.reported_at.get("ending") or rank.reported_at.get("testimony") or rank.heard_at
    told_to_end = rank.pid in log.exits.closed_pids
    if rank.ending and rank.ending.error:
        failure = failure_of(rank.ending.error, rank.rank)
        if failure.kind.role == "wrapper":  # this process only launched the one that failed
            exits = _read(failure.message)[0].exits.all
            failure = (exits[0].as_failure() if exits else None) or failure
        elif failure.kind.explained_by:
            # Another rank's cause is not this one's, but a lost peer is lost to all.
            own = (
                i.failure
                for i in printed
                if rank.rank in i.ranks or not i.ranks or i.failure.kind.is_echo
            )
            fuller = (said for said in own if said.kind.cause in failure.kind.explained_by)
            if told := next(fuller, None):
                failure = dataclasses.replace(failure, kind=told.kind, message=told.message)
        return Death(failure, at, rank.host, told_to_end)
    words = [word for word in (rank.testimony, listed, rank.ending) if word is not None]
    word = next((w for w in words if w.signal or w.exit_code is not None), Exit())
    ended = Exit(rank.rank, rank.pid, word.exit_code, word.signal)
    is_orderly = rank.ending is not None or ended.exit_code == 0
    failure = ended.as_failure() or Failure(EARLY_EXIT if is_orderly else VANISHED, rank=rank.rank)
    if log.exits.is_clean_up(ended):
        # One that had said goodbye was on its way out anyway.
        failure = Failure(EARLY_EXIT if is_orderly else BY_CAUSE["stopped"], rank=rank.rank)
    elif failure.kind is VANISHED and rank.testimony and rank.testimony.oom_kills:
        failure = Failure(BY_CAUSE["killed"], rank=rank.rank)
    if rank.testimony and rank.testimony.condition == "gone" and failure.signal != "SIGKILL":
        failure.frames = [f for t in working_threads(rank.testimony.threads)[:1] for f in t.frames]
    return Death(_explained(failure, printed), at, rank.host, told_to_end)


def _unreported(snapshot: Snapshot) -> Iterator[Death]:
    """Ranks that failed before they imported torch, or whose Python lacks the agent."""
    for launcher in snapshot.launchers:
        log, printed = _output(launcher)
        at = min((r.heard_at for r in snapshot.ranks), default=launcher.heard_at)
        for ended in log.exits.all:
            is_new = ended.rank is not None and ended.rank not in snapshot.by_rank
            is_new = is_new and not snapshot.has_roles
            if is_new and not log.exits.is_clean_up(ended) and (failure := ended.as_failure()):
                yield Death(_explained(failure, printed), at, launcher.host)


def _launcher_deaths(snapshot: Snapshot) -> Iterator[Death]:
    """What the commands' own ends and output tell, for when no rank is to blame."""
    for launcher in snapshot.launchers:
        if launcher.ending is None:
            continue
        if launcher.ending.error is not None:  # a driver, or the parent of mp.spawn
            yield Death(failure_of(launcher.ending.error, None), launcher.heard_at, launcher.host)
            continue
        log, printed = _output(launcher)
        ended = Exit(None, None, launcher.ending.exit_code, launcher.ending.signal)
        if (number := (ended.exit_code or 0) - _SHELL_SIGNAL_BASE) in _SHELL_SIGNALS:
            ended = Exit(signal=signal_name(number))
        if ended.exit_code:
            inner = (e for e in log.exits.all if e.signal and not log.exits.is_clean_up(e))
            ended = next(inner, ended)
        if failure := ended.as_failure():
            yield Death(_explained(failure, printed), launcher.heard_at, launcher.host)


def _explained(failure: Failure, printed: list[PrintedError]) -> Failure:
    """An abort or a bare exit code, with the error that the process printed on its way out."""
    own = [i for i in printed if failure.rank is None or failure.rank in i.ranks]
    unsigned = [i for i in printed if not i.ranks]
    for candidates in (own, unsigned):
        said = [i.failure for i in candidates if _accounts_for(i.failure, failure)]
        # The latest, since earlier errors were survived; but a cause before its consequences.
        said.sort(key=_weight)
        if said:
            told = said[-1]
            return dataclasses.replace(
                told,
                frames=told.frames or failure.frames,
                rank=told.rank if failure.rank is None else failure.rank,
                signal=failure.signal,
                exit_code=failure.exit_code,
            )
    return failure


def _weight(said: Failure) -> tuple[bool, ...]:
    kind = said.kind
    is_own = kind.role != "victim"
    return is_own, not kind.is_echo, kind.cause != "watchdog_abort", not said.signal


def _accounts_for(said: Failure, end: Failure) -> bool:
    if said.kind.role not in ("cause", "either", "victim"):
        return False
    if end.kind is EXIT_CODE:
        return not said.signal
    if said.signal:  # faulthandler's dump
        return said.signal == end.signal and not end.frames
    is_native = (
        said.is_thrown or not said.type or (said.type.startswith("Dist") and not said.frames)
    )
    # NCCL's watchdog ends the process that timed out, and not always by a clean abort.
    timed_out = said.kind.cause == "nccl_timeout" and said.rank is not None
    is_its_end = end.signal == "SIGABRT" or (timed_out and end.signal == "SIGSEGV")
    return is_its_end and is_native and said.kind.cause != "fatal_signal"
