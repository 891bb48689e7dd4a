"""Which phase the training thread is in, and the marks that record each change."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any, NamedTuple

from stallwatch._core import phases
from stallwatch._core.columns import Column
from stallwatch._core.phases import Phase

MAX_MARKS = 200_000  # reached only if the agent's thread has stopped reading them

SHARED = -1.0  # in place of a divisor that is not known, but is the same throughout a step
# For the notes of every step: a named tuple's own constructor is one more Python call.
make_note = tuple.__new__


class StepEnd(NamedTuple):
    step: int
    lr: float | None = None


class Update(NamedTuple):
    """By an optimizer that does not end the step."""

    optimizer: int  # see Updates.close
    lr: float | None


class Loss(NamedTuple):
    amount: Any  # as in an Increment
    divisor: float | None  # what the job divided it by, as it does to accumulate


class Reading(NamedTuple):
    """A value that belongs to the coming update."""

    amount: Any
    name: str


class Input(NamedTuple):
    """The start of a micro-batch."""

    elements: int = 0
    samples: int | None = None
    are_tokens: bool = False


class Replica:
    """One forward pass of one DataParallel replica."""

    def __init__(self, index: int, device: int, batch_size: int | None) -> None:
        self.index, self.device, self.batch_size = index, device, batch_size
        self.host_ms = 0.0
        self.device_ms: float | None = None
        self.start: Any = None  # CUDA events
        self.end: Any = None


class Replicas(NamedTuple):
    replicas: list[Replica]


class Increment(NamedTuple):
    """An amount to add to a column of the current step's row."""

    column: Column
    amount: Any  # a number, or one that the device copies to the host before the mark


class WaitingFor(NamedTuple):
    """The wait that begins is for ranks along one axis, and counts in this column too."""

    column: Column


class Unsplit(NamedTuple):
    """From here on, the device's time is not told apart into computing and waiting."""


Note = (
    StepEnd | Update | Loss | Reading | Input | Replicas | Increment | WaitingFor | Unsplit | None
)
# The phase entered, the host's clock, a note, and the device's milliseconds since the last mark.
Mark = tuple[Phase, float, Note, float | None]


class Timeline:
    """Written by the training thread alone; other threads only read its attributes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, wake: Callable[[bool], object] | None = None) -> None:
        """Stop recording. ``wake(trains)`` is called at each use of torch, and may ``start``."""
        self._wake = wake
        self.active = False
        self.thread: int | None = None
        self.phase: Phase = phases.OTHER
        self.phase_since = self.step_since = monotonic()
        self.marks: deque[Mark] = deque(maxlen=MAX_MARKS)
        self.record: Callable[[Mark], object] = self.marks.append
        self.mark_count = self.step = self.batches = self.forwards = self.backwards = 0
        self.label: tuple[str, float | None] | None = None  # a name, and its limit in seconds
        self.in_closure = False
        self.latest_pass: Phase | None = None  # forward or backward, within this step
        self.passes_count_as: Phase | None = None  # while a pipeline evaluates or infers shapes
        self.muted = False  # phases change for the watchdog, but are not timed
        self.user_ends_steps = False
        self._work_at_step_end = 0
        self.between_steps: Callable[[], object] | None = None  # called once a second at most
        self._between_steps_at = 0.0
        self.before_forward: Callable[[bool], object] | None = None  # told if it begins a step
        self.at_step_end: Callable[[], object] | None = None  # only while a trace is recorded

    def start(self) -> None:
        self.reset()
        self.active = True
        self.thread = get_ident()
        self.switch(phases.OTHER)

    def is_mine(self, trains: bool = False) -> bool:
        """Whether the calling thread is the one being timed."""
        if self._wake is not None:
            self._wake(trains)
        return self.thread == get_ident()

    def take_over(self) -> bool:
        """For work that only a training thread does: the loop need not run on the main thread."""
        if (self._wake is None and self.thread == get_ident()) or self.is_mine(True):
            return True
        if self.active and self.phase == phases.OTHER:
            self.thread = get_ident()
        return self.thread == get_ident()

    def switch(self, phase: Phase, note: Note = None) -> Phase:
        """Enter a phase, and return the one that was left."""
        previous, self.phase = self.phase, phase
        self.phase_since = now = monotonic()
        self.mark_count += 1
        if not self.muted:
            self.record((phase, now, note, None))
        return previous

    def end_step(self, phase: Phase, lr: float | None = None) -> None:
        self.step += 1
        self.latest_pass = None
        self.switch(phase, make_note(StepEnd, (self.step, lr)))
        self.step_since = self.phase_since
        self._work_at_step_end = self.forwards + self.backwards
        if self.between_steps is not None and self.step_since - self._between_steps_at >= 1:
            self._between_steps_at = self.step_since
            self.between_steps()
        if (at_step_end := self.at_step_end) is not None:
            at_step_end()

    def end_users_step(self) -> None:
        """From the first call on, optimizers no longer end steps."""
        just_ended = self.step == self.current_step() and not self.user_ends_steps
        self.user_ends_steps = True
        if not just_ended:
            self.end_step(self.phase)

    def current_step(self) -> int:
        """The step under way; until new work begins, the one that has just ended."""
        if self.step and self.forwards + self.backwards == self._work_at_step_end:
            return self.step
        return self.step + 1


timeline = Timeline()
