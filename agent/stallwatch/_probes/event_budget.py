"""Which marks get a CUDA event. With a wait in every layer, all of them would be too costly."""

from __future__ import annotations

from stallwatch._core import phases
from stallwatch._core.columns import SPLIT_EVERY_STEPS
from stallwatch._core.phases import Phase
from stallwatch._probes.nccl_variables import nccl_blocks_the_host
from stallwatch._probes.timeline import Increment, Input, Mark, StepEnd, WaitingFor

MARKS_IN_A_PASS = 32  # those of each micro-batch always get one, and so do all of a long step's
SHORT_STEP_S = 0.25
FIRST_STEPS = 32
IN_A_PASS: tuple[Phase, ...] = (phases.FORWARD, phases.BACKWARD, phases.WAIT)


class EventBudget:
    def __init__(self) -> None:
        self._is_limited: bool | None = None
        self._marks = 0
        self._timed_phase: Phase = phases.OTHER  # of the last mark that got an event
        self._step_began_at = self._spares_until = 0.0

    def spares(self, mark: Mark) -> bool:
        """Call this for every mark, in order."""
        phase, at, note, _ = mark
        self._marks = 0 if type(note) is Input else self._marks + 1
        if type(note) is StepEnd:
            if self._is_limited is None:  # with blocking waits, only events tell what is done
                self._is_limited = not nccl_blocks_the_host()
            is_short = at - self._step_began_at < SHORT_STEP_S and note.step >= FIRST_STEPS
            is_spared = is_short and (note.step + 1) % SPLIT_EVERY_STEPS and self._is_limited
            self._step_began_at, self._spares_until = at, at + SHORT_STEP_S if is_spared else 0.0
        elif self._marks > MARKS_IN_A_PASS and at < self._spares_until and self._may_spare(mark):
            return True
        self._timed_phase = phase
        return False

    def _may_spare(self, mark: Mark) -> bool:
        phase, _, note, _ = mark
        is_plain = type(note) is Increment and isinstance(note.amount, int)
        if not (note is None or type(note) is WaitingFor or is_plain) or phase not in IN_A_PASS:
            return False
        # A stretch that holds a wait has to begin with one: in a hang, a GPU that is somewhere in
        # it must not be taken for stuck in its own work.
        return self._timed_phase == phases.WAIT or phase == self._timed_phase
