"""Reports where the worker is each second, and takes a close look when the steps stop."""

from __future__ import annotations

import math
import time

from stallwatch._core import limits, phases, wire
from stallwatch._core.stacks import format_threads, is_in_debugger, stuck_frame
from stallwatch._guard import note
from stallwatch._probes.observed import observed
from stallwatch._probes.timeline import timeline
from stallwatch._probes.usual_times import UsualTimes
from stallwatch._secrets import redacted
from stallwatch._watchdog.device import DeviceWatch
from stallwatch._watchdog.idle import is_idle
from stallwatch._watchdog.life import LifeSigns, describe_children
from stallwatch._watchdog.recorder import nccl_has_unfinished
from stallwatch._watchdog.recurrence import Recurrence
from stallwatch._watchdog.stacks import capture_threads, synced_metrics

REFRESH_WHILE_ALIVE_S = 10.0
SEND_LIMIT_S = 1.0
ASLEEP_S = 3.0  # a longer gap between two checks: the process was suspended or frozen
ASLEEP_CPU_SHARE = 0.1  # of such a gap; with more, native code was at work


class Watchdog:
    def __init__(self, usual: UsualTimes, stall_after_s: float | None) -> None:
        self._usual = usual
        self._chosen_stall_after_s = stall_after_s
        self._stall_after_s = stall_after_s or limits.DEFAULT_STALL_AFTER_S
        self._look_after_s = self._stall_after_s / 5
        self.group_timeout_s: float | None = None
        self._life: LifeSigns | None = None
        self._alive_at = self._checked_at = self._looked_at = 0.0
        self._resumed_at = -math.inf
        self._in_debugger = self._idle = False
        self._device = DeviceWatch()
        self._looked_for: float | None = None  # a silence is known by the time it began
        self._printed_for: float | None = None
        self._first_marks_at: dict[tuple[str, int], int] = {}  # by the lines that it was seen at
        self._recurrence = Recurrence()
        self._standstill: tuple[float, float] | None = None  # the latest long stay or gap
        self._checked_cpu_s = 0.0
        self.is_called_hung = False  # by the server, since the last check

    @property
    def suspects_stall(self) -> bool:
        return self._life is not None

    def starved_since(self, now: float) -> float | None:
        """When it fell silent in a DataLoader with workers, if that was a while ago."""
        is_loading = (
            self.suspects_stall and timeline.phase == phases.DATA and observed.loader_workers
        )
        is_long = now - self._silent_since >= self._stall_after_s / 2
        return self._silent_since if is_loading and is_long else None

    def check(self, now: float, all_sent: bool) -> wire.Stall | None:
        """Look for signs of life. Returns a close look when it is news."""
        self._note_gap(now)
        if self._life is None:  # a time in which nobody looked for signs of life is no silence
            self._alive_at = max(self._alive_at, now - 2 * self._look_after_s)
        if not self._is_overdue(now):
            self._life, self._in_debugger, self._idle = None, False, False
            self._device.update(None, now)
            return None
        if self._life is None:
            self._life = LifeSigns()
        elif self._life.seen(now):
            self._alive_at = now
        if self._in_debugger or self._idle:
            self._note_idleness(capture_threads())
        # Not tied to signs of life: a rank that waits may well have busy loader workers.
        blocked_since = max(timeline.phase_since, self._life.collectives_moved_at)
        is_blocked = now - blocked_since >= self._look_after_s and not (
            self._in_debugger or self._idle
        )
        stall = blocked_since if is_blocked else None
        # Asking CUDA can block with the GIL held, so the stacks and counters must be out by then.
        is_new = stall is not None and stall != self._device.seen.stall
        is_out = not is_new and (all_sent or now - self._looked_at >= SEND_LIMIT_S)
        has_news = self._device.update(stall, now, may_ask=is_out)
        self._alive_at = max(self._alive_at, self._device.progressed_at)
        is_silent = now - self._silent_since >= self._look_after_s
        if is_silent and self._looked_for != self._silent_since:
            self._looked_for, has_news = self._silent_since, True
        is_stale = not is_silent and now - self._looked_at > REFRESH_WHILE_ALIVE_S
        return self.look(now) if is_new or has_news or is_stale else None

    def _note_gap(self, now: float) -> None:
        gap_s, cpu_s = now - self._checked_at, time.process_time()
        if gap_s > ASLEEP_S:
            self._alive_at = now
            if self._checked_at:
                self._resumed_at, self._standstill = now, (self._checked_at, now)
                if cpu_s - self._checked_cpu_s < ASLEEP_CPU_SHARE * gap_s:
                    self._usual.stoppages.add(*self._standstill)
        self._checked_at, self._checked_cpu_s = now, cpu_s

    def discount_hang(self, now: float, role: str | None, server_listens: bool) -> None:
        """Keeps a hang out of what is learned. A rank that only waits goes by the server's word."""
        is_hung, self.is_called_hung = self.is_called_hung, False
        if is_hung and self._standstill is not None:  # the job may be in its next one by now
            self._usual.stoppages.add(*self._standstill)
        if self.suspects_stall and now - timeline.phase_since >= self._look_after_s:
            self._standstill = timeline.phase_since, now
            status = self.status(now)
            due_s, status.due_silence_s = status.due_silence_s, 0.0
            is_stuck = self._is_stuck(status, role, server_listens)
            if is_stuck or (is_hung and status.quiet_s >= self._look_after_s):
                self._recurrence.note(limits.working_phase(status), status.step, status.quiet_s)
            if is_stuck and due_s:
                self._usual.scheduled.add(*self._standstill)
            is_hung |= self._in_debugger or (
                is_stuck and status.quiet_s >= limits.USUAL_FACTOR * due_s
            )
        if is_hung and self._standstill is not None:
            self._usual.stoppages.add(*self._standstill)

    def _is_overdue(self, now: float) -> bool:
        """Whether this step, or this phase of it, takes longer than the job's own do."""
        phase = phases.WAIT if timeline.phase == phases.JOINING else timeline.phase
        step_s = max(self._look_after_s, 2 * self._usual.typical_step_s())
        stay_s = max(self._look_after_s, 1.2 * self._usual.longest_stay_s(phase))
        if timeline.label and timeline.label[1]:
            stay_s = min(stay_s, timeline.label[1] / 2)
        return now - timeline.step_since > step_s or now - timeline.phase_since > stay_s

    def _note_idleness(self, threads: list[wire.Thread]) -> None:
        was_idle = self._in_debugger or self._idle
        self._in_debugger, self._idle = is_in_debugger(threads), is_idle(threads)
        if was_idle and not (self._in_debugger or self._idle):
            self._alive_at = self._checked_at

    def look(self, now: float) -> wire.Stall:
        self._looked_at = now
        step, marks, threads = timeline.step, timeline.mark_count, capture_threads()
        self._note_idleness(threads)
        seen = self._device.seen
        return wire.Stall(
            step,
            marks,
            threads,
            seen.groups,
            describe_children(),
            phase=timeline.phase,
            device_phase=seen.phase,
            # As for the signs of life: only while the training thread adds nothing to it.
            has_unfinished=None if seen.stall is None else nccl_has_unfinished(),
            device_idle=seen.is_idle,
            replays_graphs=observed.replays_graphs,
            synced_metrics=synced_metrics(),
            has_waited_here=self._has_waited_at(stuck_frame(threads), marks),
        )

    def _has_waited_at(self, frame: wire.Frame | None, marks: int) -> bool:
        if frame is None:
            return False
        return self._first_marks_at.setdefault((frame.file, frame.line), marks) != marks

    def status(self, now: float) -> wire.Status:
        label = timeline.label
        return wire.Status(
            step=timeline.step,
            phase=timeline.phase,
            marks=timeline.mark_count,
            phase_s=max(now - timeline.phase_since, 0.0),
            since_step_s=max(now - timeline.step_since, 0.0),
            quiet_s=max(min(now, self._checked_at) - self._silent_since, 0.0),
            device_phase=self._device.seen.phase,
            slowest_s=self._usual.slowest_s(),
            longest_pause_s=self._usual.longest_pause_s,
            due_silence_s=self._recurrence.expected_s(
                self._device.seen.phase or timeline.phase, timeline.step
            ),
            stall_after_s=self._chosen_stall_after_s,
            group_timeout_s=self.group_timeout_s,
            in_debugger=self._in_debugger,
            idle=self._idle,
            has_just_resumed=now - self._resumed_at < ASLEEP_S,
            batches=timeline.batches,
            forwards=timeline.forwards,
            backwards=timeline.backwards,
            label=wire.clip(label[0]) if label else None,
            label_limit_s=label[1] if label else None,
        )

    def print_if_stuck(
        self, status: wire.Status, rank: int, role: str | None, server_listens: bool
    ) -> bool:
        """Say so on stderr, once for each stall, so that the agent helps with no server."""
        if self._printed_for == self._silent_since:
            return False
        if not self._is_stuck(status, role, server_listens):
            return False
        phase, waiting = limits.working_phase(status), self._is_waiting(status)
        self._printed_for = self._silent_since
        threads = capture_threads()
        frame = stuck_frame(threads)
        what = "has waited for other ranks" if waiting else "has shown no sign of life"
        where = "" if waiting or phase == phases.OTHER else f" ({phase})"
        place = f", at {frame.file}:{frame.line}" if frame else ""
        who = f"{role} rank {rank}" if role else f"rank {rank}"
        note(
            f"{who} {what} for {status.quiet_s:.0f} s "
            f"in step {status.step + 1}{where}{place}\n{format_threads(redacted(threads))}"
        )
        return True

    def _is_stuck(self, status: wire.Status, role: str | None, server_listens: bool) -> bool:
        if status.in_debugger or status.idle:
            return False
        # Only a server can see whether the others are merely saving a checkpoint, or have the turn.
        if server_listens and (
            self._is_waiting(status) or (role and limits.may_await_its_turn(status))
        ):
            return False
        return status.quiet_s >= limits.quiet_limit_s(status, self._stall_after_s)

    def _is_waiting(self, status: wire.Status) -> bool:
        unfinished = any(not c.done for group in self._device.seen.groups for c in group.recent)
        unseen = status.group_timeout_s and status.device_phase  # as in a graph's collectives
        return limits.working_phase(status) in phases.WAITING or unfinished or bool(unseen)

    @property
    def _silent_since(self) -> float:
        return max(timeline.phase_since, self._alive_at)
