"""Finds memory that grows at a steady rate, unlike a warm-up, which levels off."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stallwatch._core.columns import Column, SeriesKind
from stallwatch_server.diagnosis.signals import robust
from stallwatch_server.diagnosis.signals.gpu_use import lately
from stallwatch_server.diagnosis.signals.recent_steps import step_s
from stallwatch_server.diagnosis.signals.robust import Floats
from stallwatch_server.snapshot import Snapshot

SPANS_S = (40, 280)  # and beyond these, the later half of the attempt
BLOCKS = 8
MIN_GROWTH_MIB = 64.0


@dataclass(frozen=True)
class Growth:
    lane: str
    mib_per_s: float
    span_s: float
    steady: bool


def growing(
    snapshot: Snapshot, kind: SeriesKind, name: Column, floor: Column, now: float
) -> Iterator[Growth]:
    """Over minutes by the column ``name``; over hours by the lowest values of ``floor``."""
    if (window := snapshot.windows.get(kind)) is None:
        return
    # A peak also climbs as larger inputs turn up, but in jumps; it is exact, so more can be asked.
    wobble = 0.12 if name == "peak_mib" else 0.35
    # Memory swings within a step, so each block has to hold a whole one.
    least_s = BLOCKS * step_s(snapshot)
    for span_s in (span_s for span_s in SPANS_S if span_s >= least_s):
        if (values := lately(window, name, span_s, now, least_s / BLOCKS)) is None:
            return
        steps = None
        if name == "peak_mib":
            steps = lately(window, "steps_total", span_s, now, least_s / BLOCKS)
        yield from _growing(window.lanes, values, span_s, wobble, steps)
    history = snapshot.history.get(kind)
    if history is not None and floor in history.lows:
        count = max((len(history.x) - 1) // 2 // BLOCKS, 1) * BLOCKS
        long_s = float(history.x[-1] - history.x[-1 - count]) if count < len(history.x) else 0.0
        if long_s > max(SPANS_S[-1], least_s):
            # The newest bucket is still filling.
            yield from _growing(
                history.lanes, history.lows[floor][:, -1 - count : -1], long_s, wobble
            )


def _growing(
    lanes: Sequence[str], values: Floats, span_s: float, wobble: float, steps: Floats | None = None
) -> Iterator[Growth]:
    blocks = robust.in_blocks(values, BLOCKS)
    grown = np.fmin.reduce(blocks[:, -1], axis=-1) - np.fmin.reduce(blocks[:, 0], axis=-1)
    rows = np.flatnonzero(grown >= MIN_GROWTH_MIB)
    if not len(rows):
        return
    rises = np.diff(np.fmin.reduce(blocks[rows], axis=-1)).T
    steady, later = _is_steady(rises, span_s, wobble), rises[-3:].mean(axis=0)
    if steps is not None:
        # The allocator is read as steps end, so blocks of equal time hold unequal numbers of them.
        counts = np.diff(np.fmin.reduce(robust.in_blocks(steps[rows], BLOCKS), axis=-1)).T
        steady |= _is_steady(rises / np.where(counts > 0, counts, np.nan), span_s, wobble)
    for row, rise, is_steady in zip(rows.tolist(), later.tolist(), steady.tolist(), strict=True):
        if rise > 0:
            yield Growth(lanes[row], rise * BLOCKS / span_s, span_s, is_steady)


def _is_steady(rises: Floats, span_s: float, wobble: float) -> NDArray[np.bool_]:
    mean, earlier, later = rises.mean(axis=0), rises[:3].mean(axis=0), rises[-3:].mean(axis=0)
    steady: NDArray[np.bool_] = (rises.min(axis=0) >= 0.3 * mean) & (later >= 0.75 * earlier)
    if span_s == SPANS_S[0]:  # so short a look must tell a line from a warm-up's curve
        steady = (np.abs(rises - mean).max(axis=0) <= wobble * mean) & (later >= 0.88 * earlier)
    return steady
