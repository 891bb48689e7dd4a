"""Who waits for whom, as far as the ranks' reports can tell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from stallwatch._core import limits, phases, wire
from stallwatch._core.layout import renumbered, with_members
from stallwatch._core.stacks import working_threads
from stallwatch._core.waiting import Records, Wait, needed_by, roots_of
from stallwatch_server.diagnosis.rules.hang.turns import Turns
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Process, Snapshot

_C10D = "torch/distributed/distributed_c10d.py"


def lines_of(threads: Sequence[wire.Thread]) -> tuple[tuple[str, int], ...]:
    return tuple((f.file, f.line) for thread in working_threads(threads) for f in thread.frames)


def current_stall(process: Process) -> wire.Stall | None:
    """Its last close look, if it has not moved since."""
    stall = process.stall
    if stall is None or stall.marks != process.status.marks:
        return None
    if process.condition and lines_of(threads_of(process)) != lines_of(stall.threads):
        return None
    return stall


def threads_of(process: Process) -> list[wire.Thread]:
    if process.condition and process.testimony:
        return process.testimony.threads
    stall = process.stall
    return stall.threads if stall is not None and stall.step == process.status.step else []


def distributed_call(process: Process) -> str | None:
    """The function of ``torch.distributed`` that it is in, by its stack."""
    is_current = process.condition or current_stall(process)
    threads = working_threads(threads_of(process)) if is_current else []
    return next((f.function for t in threads for f in t.frames if f.file.endswith(_C10D)), None)


def is_leaving(process: Process) -> bool:
    return distributed_call(process) == "destroy_process_group"


class Scene:
    """Of one world."""

    def __init__(
        self, snapshot: Snapshot, now: float, thresholds: Thresholds, turns: Turns | None = None
    ) -> None:
        self.snapshot, self.now = snapshot, now
        self.ended = [process for process in snapshot.ranks if process.has_ended]
        self.heard: list[Process] = []
        self.unheard: list[Process] = []
        for process in snapshot.ranks:
            if not process.has_ended:
                fresh = process.is_fresh("testimony" if process.condition else "status", now)
                (self.heard if fresh else self.unheard).append(process)
        chosen = (process.status.stall_after_s for process in snapshot.ranks)
        self.base_s = next(filter(None, chosen), thresholds.stall_after)
        self.turns = turns or Turns(snapshot, now, self.base_s)

    @property
    def is_suspended(self) -> bool:
        return bool(self.heard) and all(p.condition == "suspended" for p in self.heard)

    @cached_property
    def is_stalled(self) -> bool:
        """A cheap test that spares a healthy run all the rest."""
        return any(
            process.condition
            or process.status.since_step_s >= min(self.base_s, process.status.label_limit_s or 1e9)
            for process in self.heard
        )

    @cached_property
    def cap_s(self) -> float:
        """Half the shortest timeout that is running; infinite if nobody waits in a collective."""
        caps = [w.group.timeout_s / 2 for w in self.waits if w.group and w.group.timeout_s]
        caps = caps or [limits.cap_s(p.status) for p in self.waiting if not is_leaving(p)]
        return max(min(caps, default=float("inf")), self.base_s)

    @property
    def patient_s(self) -> float:
        return min(limits.PATIENT_FACTOR * self.base_s, self.cap_s)

    def is_past_limit(self, status: wire.Status, quiet_s: float) -> bool:
        """Whether a rank with this status has shown no sign of life for too long."""
        if quiet_s >= limits.quiet_limit_s(status, self.base_s):
            return True
        capped_s = max(self.cap_s, limits.usual_limit_s(status))
        return status.label_limit_s is None and min(quiet_s, self.waited_s) >= capped_s

    @cached_property
    def on_nccl(self) -> bool:
        """A host then runs ahead, and waits for its peers at any later CUDA call.

        Any rank's word will do: one that froze early has not said where it trains.
        """
        ranks = self.snapshot.ranks if self.snapshot.world_size > 1 else ()
        return any(rank.status.group_timeout_s and rank.facts.gpu_uuids for rank in ranks)

    def shows_life(self, process: Process) -> bool:
        return not process.condition and process.status.quiet_s < self.base_s / 2

    def may_wait_unseen(self, process: Process) -> bool:
        """Unless it shows life, its GPU is idle, or its record of collectives is complete."""
        if not self.on_nccl or self.shows_life(process):
            return False
        stall = current_stall(process)
        if stall is None:
            return bool(process.status.step or process.condition)
        is_recorded = stall.has_unfinished is not None or any(g.recent for g in stall.groups)
        is_complete = (is_recorded or not process.status.step) and not stall.replays_graphs
        return not (stall.device_idle or is_complete)

    @cached_property
    def records(self) -> Records:
        size, first = self.snapshot.world_size, self.snapshot.first_rank
        groups = {
            process.rank: {
                group.name: renumbered(group, first)
                for group in with_members(stall.groups, process.layout, size)
                if max(group.ranks or [0]) < size  # else it spans worlds, and has its own numbers
            }
            for process in self._able_to_wait
            if (stall := current_stall(process))
        }
        return Records(size, groups, first)

    @cached_property
    def _able_to_wait(self) -> list[Process]:
        return [p for p in self.heard if p.condition != "suspended" and not p.status.in_debugger]

    @cached_property
    def waits(self) -> list[Wait]:
        calls = {r: own for r in self.records.groups if (own := self.records.unfinished(r))}
        unrecorded = [
            p.rank for p in self._able_to_wait if p.rank not in calls and _says_it_waits(p)
        ]

        def find() -> list[Wait]:
            return self.records.waits((c for own in calls.values() for c in own), unrecorded)

        waits = find()
        if not roots_of(waits) and (idlers := self._not_held_up(waits, calls)):
            calls = {rank: own for rank, own in calls.items() if rank not in idlers}
            waits = find()
        if presumed := self._presumed_to_wait(waits):
            unrecorded += presumed
            waits = find()
        return waits

    def _not_held_up(self, waits: list[Wait], ranks: Iterable[int]) -> set[int]:
        """Ranks that others wait for, and whose own operations run in the background.

        A pipeline stage that has posted its next receive and then sticks is no part of a deadlock.
        """
        needed = needed_by(waits)
        return {r for r in ranks if r in needed and _is_free(self.snapshot.by_rank[r])}

    def _presumed_to_wait(self, waits: list[Wait]) -> list[int]:
        """Ranks that are blocked on their GPU, while another rank explains why they would be.

        They may hold the GIL as they wait, or wait in a collective that nothing records.
        """
        waiting = {rank for wait in waits for rank in wait.ranks}
        needed = needed_by(waits)
        others = [p for p in self.heard if p.rank not in waiting]
        blocked = [
            p
            for p in others
            if self.on_nccl
            and not self.shows_life(p)
            and (self.may_wait_unseen(p) if p.condition == "frozen" else p.status.device_phase)
        ]
        ranks = {process.rank for process in blocked}
        stalled = [
            p
            for p in others
            if p.rank not in ranks
            and (not waits or p.rank in needed)
            and (p.condition or p.status.since_step_s >= self.base_s / 2)
            and (p.condition == "suspended" or not self.may_wait_unseen(p))
        ]
        if stalled:
            return sorted(ranks)
        # A GPU that has not got as far as the collective explains a frozen rank too.
        if any(p.status.device_phase in phases.WORK for p in self.heard if not p.condition):
            return [process.rank for process in blocked if process.condition]
        return []

    @cached_property
    def waiting(self) -> list[Process]:
        ranks = {rank for wait in self.waits for rank in wait.ranks}
        return [process for process in self.heard if process.rank in ranks]

    @cached_property
    def waited_s(self) -> float:
        return max(map(blocked_s, self.waiting), default=0.0)

    @cached_property
    def awaited(self) -> set[int]:
        return roots_of(self.waits)

    @cached_property
    def at_issue(self) -> list[Process]:
        """The live ranks to judge: those waited for or, where nobody waits, all of them."""
        ranks = [p for p in self.heard if p.rank in self.awaited] if self.waiting else self.heard
        return [p for p in ranks if not (p.status.idle or self._awaits_its_turn(p))]

    def _awaits_its_turn(self, process: Process) -> bool:
        """No turn may last until a timeout ends the job."""
        is_awaited = process.rank in self.awaited
        is_in_time = not is_awaited or self.waited_s < self.cap_s
        return is_in_time and self.turns.excuses(process, is_awaited)


def blocked_s(process: Process) -> float:
    """How long it has been where it is. A frozen rank's status stands still."""
    testimony = process.testimony if process.condition else None
    return testimony.for_s if testimony else process.status.phase_s


def quiet_s(process: Process) -> float:
    return blocked_s(process) if process.condition else process.status.quiet_s


def _says_it_waits(process: Process) -> bool:
    stall = current_stall(process)
    if stall and stall.has_unfinished and not any(group.recent for group in stall.groups):
        return True
    if process.condition:  # its status is from before it froze
        return distributed_call(process) is not None or bool(stall and stall.phase == phases.WAIT)
    phase_says_so = process.status.phase in phases.WAITING and not process.status.device_phase
    return phase_says_so or process.status.device_phase == phases.WAIT or is_leaving(process)


def _is_free(process: Process) -> bool:
    """Its stream has run dry, and its host is neither in a collective nor in a wait for the GPU."""
    stall = current_stall(process)
    if not (stall and stall.device_idle) or process.status.phase in phases.WAITING:
        return False
    innermost = (thread.frames[-1] for thread in working_threads(stall.threads) if thread.frames)
    return not any("/torch/cuda/" in f.file or f.function == "synchronize" for f in innermost)
