"""Turns the timeline's marks into a row for each step. Runs on the agent's thread."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from typing import Generic, TypeVar, cast

from stallwatch._core import phases
from stallwatch._core.columns import SPLIT_COLUMNS, Column, column_of
from stallwatch._core.phases import Phase
from stallwatch._probes.checkpoints import saves
from stallwatch._probes.event_budget import IN_A_PASS
from stallwatch._probes.garbage import take_pauses_s
from stallwatch._probes.learning.updates import Updates
from stallwatch._probes.timeline import (
    Increment,
    Input,
    Loss,
    Mark,
    Note,
    Reading,
    Replicas,
    StepEnd,
    Unsplit,
    Update,
    WaitingFor,
)
from stallwatch._probes.usual_times import STEP, UsualTimes
from stallwatch._rows import Row, Rows

# Forward without gradients on a training batch: a teacher if it comes every step, else evaluation.
_NO_GRAD = cast("Phase", "no_grad")  # only until the step is closed
_Part = TypeVar("_Part")


class _Durations(Generic[_Part]):
    """Milliseconds by part of a step, on the host's clock and on the device's."""

    def __init__(self) -> None:
        self.host: defaultdict[_Part, float] = defaultdict(float)
        self.device: defaultdict[_Part, float] = defaultdict(float)  # NaN if some is unknown

    def add(self, part: _Part, host_ms: float, device_ms: float | None) -> None:
        self.host[part] += host_ms
        self.device[part] += math.nan if device_ms is None else device_ms


class StepTimer:
    def __init__(self, rows: Rows, updates: Updates, usual: UsualTimes) -> None:
        self._rows, self._updates, self._usual = rows, updates, usual
        self._phase: Phase = phases.OTHER
        self._since = 0.0
        self._begun = False
        self._step = 0
        self._whole_step: _Durations[Phase] = _Durations()
        self._batch: _Durations[Phase] = _Durations()  # since the last batch was drawn
        self._waits: _Durations[Column] = _Durations()
        self._waiting_for: Column | None = None
        self._had_no_grad = self._is_unsplit = False
        self._totals: defaultdict[Column, float] = defaultdict(float)
        self._replicas: dict[int, dict[Column, float]] = {}

    def read(self, marks: deque[Mark]) -> None:
        for _ in range(len(marks)):
            phase, at, note, device_ms = marks.popleft()
            if self._begun:  # start-up is no part of the first step
                self._add_time((at - self._since) * 1000, device_ms)
            self._begun = self._begun or phase not in (phases.OTHER, *phases.WAITING)
            if phase == phases.DATA and self._phase not in (phases.DATA, phases.WAIT):
                self._close_batch()
            self._phase, self._since = phase, at
            if phase != phases.WAIT:
                self._waiting_for = None
            if note is not None:
                self._take_note(note, at)

    def _add_time(self, host_ms: float, device_ms: float | None) -> None:
        phase = phases.WAIT if self._phase == phases.JOINING else self._phase
        column = phases.OTHER if phase == phases.GRAPH else phase  # its parts cannot be seen
        self._batch.add(column, host_ms, device_ms)
        if self._waiting_for is not None:
            self._waits.add(self._waiting_for, host_ms, device_ms)
        self._usual.learn(phase, self._since, max(host_ms, device_ms or 0.0) / 1000)

    def _take_note(self, note: Note, at: float) -> None:
        if isinstance(note, StepEnd):
            self._updates.close(note.step, at, 1, note.lr)
            self._close_step(note, at)
        elif isinstance(note, (Loss, Reading)):
            self._updates.take(note)
        elif isinstance(note, Update):
            self._updates.close(self._step + 1, at, note.optimizer, note.lr)
        elif isinstance(note, Input):
            self._totals["micro_batches"] += 1
            if note.elements:
                self._totals["input_elements"] += note.elements
            if note.samples is not None:
                self._totals["batch_size"] += note.samples
            if note.are_tokens:
                self._totals["tokens"] += note.elements
        elif isinstance(note, Increment) and note.column == "skipped_steps":
            self._totals[note.column] += bool(note.amount)
            if note.amount:
                self._updates.skip(self._step + 1, at)
        elif isinstance(note, Increment):
            self._totals[note.column] += note.amount
        elif isinstance(note, WaitingFor):
            self._waiting_for = note.column
        elif isinstance(note, Replicas):
            self._add_replicas(note)
        elif isinstance(note, Unsplit):
            self._is_unsplit = True

    def _add_replicas(self, note: Replicas) -> None:
        self._totals["replicas_used"] = max(self._totals["replicas_used"], len(note.replicas))
        for replica in note.replicas:
            row = self._replicas.setdefault(
                replica.index, defaultdict(float, {"device_clock": 1.0})
            )
            row["device"] = replica.device
            row["forward_ms"] += replica.host_ms if replica.device_ms is None else replica.device_ms
            row["device_clock"] *= replica.device_ms is not None
            if replica.batch_size is not None:
                row["batch_size"] += replica.batch_size

    def _close_batch(self) -> None:
        batch, self._batch = self._batch, _Durations()
        renamed: dict[Phase, Phase] = {}
        if phases.EVAL in batch.host:
            trained = phases.FORWARD in batch.host or phases.BACKWARD in batch.host
            renamed = {phases.EVAL: _NO_GRAD} if trained else {phases.DATA: phases.EVAL}
        for phase, host_ms in batch.host.items():
            self._whole_step.add(renamed.get(phase, phase), host_ms, batch.device[phase])

    def _close_step(self, end: StepEnd, at: float) -> None:
        self._close_batch()
        step, self._whole_step = self._whole_step, _Durations()
        on_device = bool(step.device) and not math.isnan(sum(step.device.values()))
        phase_ms = step.device if on_device else step.host
        had_no_grad, self._had_no_grad = self._had_no_grad, _NO_GRAD in phase_ms
        if self._had_no_grad:
            phase_ms[phases.FORWARD if had_no_grad else phases.EVAL] += phase_ms.pop(_NO_GRAD)
        step_ms = sum(phase_ms.values())
        row: Row = {"step_ms": step_ms, "wait_ms": 0.0, "other_ms": 0.0}
        row.update(self._totals)
        waits, self._waits = self._waits, _Durations()
        row.update(waits.device if on_device else waits.host)
        row.update((column_of(phase), ms) for phase, ms in phase_ms.items())
        is_unsplit, self._is_unsplit = self._is_unsplit, False
        if is_unsplit and on_device:
            row = {name: value for name, value in row.items() if name not in SPLIT_COLUMNS}
            row["unsplit_ms"] = sum(phase_ms.get(phase, 0.0) for phase in IN_A_PASS)
        began_at = at - sum(step.host.values()) / 1000
        row["gc_ms"] = 1000 * take_pauses_s(began_at, at)
        if saving_s := saves.take_s(began_at, at):
            row["checkpoint_ms"] = 1000 * saving_s
        row["device_clock"] = float(on_device)
        if end.step == self._step + 1:  # else it spans several, or some of its marks were dropped
            self._rows.add("steps", at, row, step=end.step)
            for index, replica in self._replicas.items():
                self._rows.add("replicas", at, replica, step=end.step, part=index)
            self._usual.learn(STEP, began_at, step_ms / 1000)
        self._begun, self._step = True, end.step
        self._totals.clear()
        self._replicas.clear()
        self._usual.end_step(end.step, at)
