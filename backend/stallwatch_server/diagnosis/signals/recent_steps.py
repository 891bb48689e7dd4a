"""The steps on which workers can be compared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stallwatch._core.columns import Column, column_of
from stallwatch._core.lanes import WorkerLane
from stallwatch._core.phases import Phase
from stallwatch_server.diagnosis.signals.robust import Floats, median, typical
from stallwatch_server.snapshot import TIME_SPAN_S, Process, Snapshot, Window

WARM_UP_STEPS = 3
LONG_STEP_S = 4.0  # of such steps, only the first is warm-up
FEWEST_STEPS = 4
STALE_S = 10.0
_LANES_FOR_PACE = 8
Indices = NDArray[np.intp]


def step_s(snapshot: Snapshot) -> float:
    """How long a step takes lately; 0 before the first."""
    window = snapshot.windows.get("steps")
    if window is None:
        return 0.0
    recent = np.fmax.reduce(window.column("step_ms")[:_LANES_FOR_PACE, -9:], initial=np.nan)
    recent = recent[~np.isnan(recent)]
    return float(median(recent)) / 1000 if len(recent) else 0.0


def whole_steps_s(snapshot: Snapshot, seconds: int) -> int:
    """At least that long, and long enough for readings to cover all phases of a step or two."""
    window = snapshot.windows.get("steps")
    longest_s = TIME_SPAN_S - (2 * window.paced_s if window else 0)
    return min(max(seconds, math.ceil(2 * step_s(snapshot))), longest_s)


def has_trained(snapshot: Snapshot, seconds: float, now: float) -> bool:
    """Whether steps have been coming for that long, with no pause."""
    window = snapshot.windows.get("steps")
    if window is None or not len(window.x):
        return False
    times = np.fmax.reduce(window.column("time")[:_LANES_FOR_PACE])
    times = times[~np.isnan(times)]
    if len(times) < WARM_UP_STEPS:
        return False
    gaps = np.append(times[1:], max(now - window.paced_s, times[-1])) - times
    pauses = np.flatnonzero(gaps > max(STALE_S / 2, 3 * float(median(gaps[-32:]))))
    if len(pauses):
        return bool(pauses[-1] + 1 < len(times) and times[-1] - times[pauses[-1] + 1] >= seconds)
    # A window of very short steps can be full before it spans that long.
    return bool(times[-1] - times[0] >= seconds or window.x[0] > len(window.x))


def since_first_step_s(snapshot: Snapshot, now: float) -> float:
    times = [snapshot.windows["steps"].column("time")[:_LANES_FOR_PACE]]
    if (history := snapshot.history.get("steps")) is not None and "time" in history.lows:
        times.append(history.lows["time"][:_LANES_FOR_PACE])
    return now - min(float(np.fmin.reduce(some, axis=None, initial=now)) for some in times)


def worker_of(snapshot: Snapshot, lane: str) -> tuple[Process | None, int | None]:
    """The rank of a lane such as "3" or "3/1", and the number after the slash."""
    worker = WorkerLane.parse(lane)
    return (snapshot.by_rank.get(worker.rank), worker.part) if worker else (None, None)


def timed_truly(snapshot: Snapshot, window: Window) -> NDArray[np.bool_]:
    """Cells whose phases can be trusted: on CUDA, a host clock times only the launches."""
    ranks = [worker_of(snapshot, lane)[0] for lane in window.lanes]
    on_cpu = np.array([rank is not None and not rank.facts.gpu_uuids for rank in ranks])
    trusted = np.asarray(on_cpu[:, None] | (window.column("device_clock") == 1))
    if "unsplit_ms" in window.columns:  # ranks with few waits split every step, and others do not
        trusted &= np.isnan(window.columns["unsplit_ms"]).all(axis=0)
    return trusted


@dataclass(frozen=True)
class Steps:
    """Some lanes of a window, and steps that all of them have measured."""

    window: Window
    rows: Indices
    slots: Indices
    times: Floats

    @classmethod
    def shared(
        cls, window: Window, rows: Sequence[int], known: NDArray[np.bool_], now: float
    ) -> Steps | None:
        """Leaves out lanes that have gone quiet, or that miss many steps."""
        chosen = np.array(rows, np.intp)
        times = window.column("time")
        gaps = np.diff(np.fmax.reduce(times[chosen[:_LANES_FOR_PACE], -9:], initial=np.nan))
        gaps = gaps[~np.isnan(gaps)]
        gap_s = float(median(gaps)) if len(gaps) else 0.0
        cells = known[chosen] & (window.x > (1 if gap_s >= LONG_STEP_S else WARM_UP_STEPS))
        if not cells.any():
            return None
        counts = cells.sum(axis=1)
        latest = times[chosen, cells.shape[1] - 1 - cells[:, ::-1].argmax(axis=1)]
        newest = np.fmax.reduce(latest[counts > 0])
        stale_s = STALE_S + window.paced_s
        current = (counts > 0) & (latest >= newest - stale_s - 1.5 * gap_s)
        current &= counts >= counts[current].max(initial=0) / 2
        slots = np.flatnonzero(cells[current].all(axis=0))
        if not current.any() or len(slots) < 2:
            return None
        steps = cls(window, chosen[current], slots, times[chosen[current][0], slots])
        is_stale = now - steps.times[-1] > stale_s + 3 * steps.span_s / len(slots)
        return None if is_stale else steps

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def span_s(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def lanes(self) -> list[str]:
        return [self.window.lanes[row] for row in self.rows]

    @property
    def typical_step_ms(self) -> float:
        return max(float(typical(self.window.column("step_ms")[self.rows[0], self.slots])), 1e-3)

    def covering(self, seconds: float, at_least: int) -> Steps | None:
        """The latest steps that fill that time. A pause counts as little more than a step."""
        gaps = (self.times[1:] - self.times[:-1])[::-1]
        elapsed = np.cumsum(np.minimum(gaps, max(1.0, 4 * float(median(gaps)))))
        count = max(int(np.searchsorted(elapsed, seconds)) + 2, at_least)
        return self.last(count) if count <= len(self) else None

    def filling(self, seconds: float, at_most: int) -> int:
        """How many steps to ask for: ``at_most``, or of long ones as many as fit in that time."""
        gap_s = float(median(np.diff(self.times[-FEWEST_STEPS - 1 :])))
        return min(max(int(seconds / max(gap_s, 1e-3)), FEWEST_STEPS), at_most)

    def last(self, count: int) -> Steps:
        return Steps(self.window, self.rows, self.slots[-count:], self.times[-count:])

    def only(self, lanes: Indices) -> Steps:
        return Steps(self.window, self.rows[lanes], self.slots, self.times)

    def of(self, cells: Floats) -> Floats:
        return cells[self.rows[:, None], self.slots].astype(np.float64, copy=False)

    def column(self, name: Column) -> Floats:
        return self.of(self.window.column(name))

    def total_ms(self, *phases: Phase | Literal["gc"]) -> Floats:
        """A phase that a step never entered took no time."""
        total = np.zeros((len(self.rows), len(self.slots)))
        for phase in phases:
            if column_of(phase) in self.window.columns:
                total += np.fmax(self.column(column_of(phase)), 0.0)
        return total
