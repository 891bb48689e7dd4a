"""A silence that keeps a schedule, and ends by itself each time, is the job's habit and no hang.

It raises no limit in general. The job gets more time only in the phase and the steps in which the
next one is due, and only about as much as the earlier ones took.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

TIMES = 3
STEPS_AGREE_WITHIN = 0.1  # a schedule by the clock keeps to no exact number of steps
LENGTHS_AGREE_WITHIN = 1.5


class _Silence(NamedTuple):
    step: int
    seconds: float


class Recurrence:
    def __init__(self) -> None:
        self._by_phase: dict[str, deque[_Silence]] = {}

    def note(self, phase: str, step: int, seconds: float) -> None:
        """Called for as long as the silence lasts."""
        seen = self._by_phase.setdefault(phase, deque(maxlen=TIMES + 1))
        if seen and seen[-1].step == step:
            seconds = max(seconds, seen.pop().seconds)
        seen.append(_Silence(step, seconds))

    def expected_s(self, phase: str, step: int) -> float:
        """How long a silence is due in this phase of this step; 0 if none is."""
        over = [one for one in list(self._by_phase.get(phase, ())) if one.step < step][-TIMES:]
        if len(over) < TIMES:
            return 0.0
        steps, lengths_s = [*(one.step for one in over), step], [one.seconds for one in over]
        gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
        is_regular = max(gaps) - min(gaps) <= STEPS_AGREE_WITHIN * max(gaps)
        is_alike = max(lengths_s) <= LENGTHS_AGREE_WITHIN * min(lengths_s)
        return max(lengths_s) if is_regular and is_alike else 0.0
