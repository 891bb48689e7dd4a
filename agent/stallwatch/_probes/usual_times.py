"""How long a job's steps and phases usually take. A hang or a suspension teaches nothing.

The server's word that a stay was a hang may come after its end. A long stay therefore counts at
once, but can be taken back for a while.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stallwatch._core import phases

STEP = "step"
RECENT_STEPS = 64
STEPS_TO_LEARN = 3
TYPICAL_STEPS = 9
LONG_S = 0.5
TAKE_BACK_S = 60.0
_NO_PAUSE = (*phases.COMPUTE, phases.GRAPH, phases.WAIT, STEP)


class _Stay(NamedTuple):
    name: str
    began_at: float
    seconds: float
    step: int  # those completed before it


class Stoppages:
    """The recent stretches of time in which the job stood still."""

    def __init__(self) -> None:
        self._spans: tuple[tuple[float, float], ...] = ()  # replaced whole: other threads read it

    def __bool__(self) -> bool:
        return bool(self._spans)

    def add(self, began_at: float, until: float) -> None:
        spans = list(self._spans[-RECENT_STEPS:])
        while spans and spans[-1][1] >= began_at:
            first, last = spans.pop()
            began_at, until = min(began_at, first), max(until, last)
        self._spans = (*spans, (began_at, until))

    def within_s(self, first: float, last: float) -> float:
        return sum(max(min(until, last) - max(began, first), 0.0) for began, until in self._spans)


def _longest(stays: Iterable[tuple[str, float]]) -> dict[str, float]:
    return dict(sorted(stays, key=lambda stay: stay[1]))


class UsualTimes:
    def __init__(self) -> None:
        self.stoppages = Stoppages()
        self.scheduled = Stoppages()  # silences that are the job's habit, and have their own limit
        self._step = 0
        self._long: tuple[_Stay, ...] = ()  # those that can still be taken back
        self._slowest: dict[int, dict[str, float]] = {}  # of the last two spans of RECENT_STEPS
        self._first_step: dict[str, float] = {}  # counts only until there are enough steps
        self._recent_steps: deque[_Stay] = deque(maxlen=TYPICAL_STEPS)
        self._longest_pause_s = 0.0

    def learn(self, name: str, began_at: float, seconds: float) -> None:
        """``name`` is a phase, or ``STEP``."""
        if not self._step:  # it compiles, tunes and allocates, and says nothing about later ones
            if name != STEP and seconds > self._first_step.get(name, 0.0):
                self._first_step = {**self._first_step, name: seconds}
            return
        if name == STEP:
            self._recent_steps.append(_Stay(name, began_at, seconds, self._step))
        if seconds < LONG_S:
            self._keep(name, seconds, self._step)
        else:
            self._settle(began_at)
            self._long = (*self._long, _Stay(name, began_at, seconds, self._step))

    def end_step(self, step: int, at: float) -> None:
        self._step = step
        self._settle(at)

    @property
    def longest_pause_s(self) -> float:
        """Until the phases are learned, any long stay may come again."""
        first = self._first_steps().values() if self._step < STEPS_TO_LEARN else ()
        pauses = (stay.seconds for stay in self._sound_long() if stay.name not in _NO_PAUSE)
        return max([self._longest_pause_s, *first, *pauses])

    def typical_step_s(self) -> float:
        steps = filter(self._is_sound, list(self._recent_steps))
        return statistics.median([step.seconds for step in steps] or [0.0])

    def longest_stay_s(self, phase: str) -> float:
        return (self.slowest_s() or self._first_steps()).get(phase, 0.0)

    def slowest_s(self) -> dict[str, float]:
        """The longest recent stay in each phase, once there are enough steps to say."""
        return {} if self._step < STEPS_TO_LEARN else _longest(self._recent_stays())

    def _first_steps(self) -> dict[str, float]:
        later = (stay for stay in self._recent_stays() if stay[0] != STEP)
        return _longest([*self._first_step.items(), *later])

    def _recent_stays(self) -> Iterator[tuple[str, float]]:
        oldest = self._step // RECENT_STEPS - 1
        for number, span in self._slowest.items():
            if number >= oldest:
                yield from dict(span).items()
        for stay in self._sound_long():
            if stay.step // RECENT_STEPS >= oldest:
                yield stay.name, stay.seconds

    def _settle(self, now: float) -> None:
        while self._long and now - self._long[0].began_at - self._long[0].seconds > TAKE_BACK_S:
            if self._is_sound(oldest := self._long[0]):
                self._keep(oldest.name, oldest.seconds, oldest.step)
            self._long = self._long[1:]

    def _sound_long(self) -> list[_Stay]:
        return list(filter(self._is_sound, self._long))

    def _is_sound(self, stay: _Stay) -> bool:
        if not (self.stoppages or self.scheduled):  # as in nearly every job
            return True
        span = stay.began_at, stay.began_at + stay.seconds
        return self.stoppages.within_s(*span) + self.scheduled.within_s(*span) < LONG_S

    def _keep(self, name: str, seconds: float, step: int) -> None:
        if (span := self._slowest.get(number := step // RECENT_STEPS)) is None:
            oldest = self._step // RECENT_STEPS - 1
            recent = {n: kept for n, kept in self._slowest.items() if n >= oldest}
            self._slowest = {**recent, number: (span := {})}
        if seconds >= span.get(name, 0.0):
            span[name] = seconds
        if seconds > self._longest_pause_s and name not in _NO_PAUSE:
            self._longest_pause_s = seconds
