"""Reading series: downsampled for charts, and row by row for export."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from stallwatch._core.columns import SPLIT_EVERY_STEPS
from stallwatch._core.pacing import DETAILED_RANKS
from stallwatch_server.store.series import packing, unsplit
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import Series, find_series
from stallwatch_server.store.series.chunks import first_x_from, raw_extent, read_rows
from stallwatch_server.store.series.packing import STEP_AXIS, TIME_COLUMN, Floats, Ints
from stallwatch_server.store.series.rollups import read_buckets, widths_of

MAX_RAW_ROWS = 200_000  # beyond this, even a narrow range is read from the rollups
WIDE_CELLS, FEWEST_POINTS = 2**19, 32  # buckets times lanes, in a chart of a very large job
_SEARCH_POINTS = 64
_SEARCH_ROUNDS = 5


@dataclass(frozen=True)
class Downsampled:
    start: int  # the first bucket's first x
    size: int
    count: int
    columns: dict[str, Buckets]
    extent: tuple[int, int]  # of the whole series; the outer buckets may reach beyond it
    is_filling: bool = False  # the last bucket is wide, and holds the newest row; it is drawn there


def full_extent(connection: sa.Connection, source: Series) -> tuple[int, int] | None:
    """The first and last x that can be charted, from raw rows or from rollups."""
    folded = source.folded_extent if widths_of(source) else None
    ends = [*(raw_extent(connection, source) or ()), *(folded or ())]
    return (min(ends), max(ends)) if ends else None


def downsample(
    connection: sa.Connection,
    source: Series,
    columns: list[str],
    points: int,
    first: int | None = None,
    last: int | None = None,
) -> Downsampled | None:
    """About ``points`` buckets at most, over the part of ``first`` to ``last`` that has data."""
    if (extent := full_extent(connection, source)) is None:
        return None
    first = extent[0] if first is None else max(first, extent[0])
    last = extent[1] if last is None else min(last, extent[1])
    if first > last:
        return None
    unit = packing.unit_of(source.axis)
    rows = (last - first) // unit + 1
    extra = unsplit.also_needed(source, columns)
    per_bucket = max(math.ceil(rows / points), SPLIT_EVERY_STEPS if extra else 1)
    widths = widths_of(source)
    # Up to twice too wide: half the points cost a quarter of the reading.
    width = max((width for width in widths if width <= 2 * per_bucket), default=1)
    if widths and (first < source.raw_from or rows * len(source.lanes) > MAX_RAW_ROWS):
        width = max(width, widths[0])
    size = math.ceil(per_bucket / width) * width * unit
    start = first // size * size
    count = (last - start) // size + 1
    buckets = read_buckets(
        connection, source, [*dict.fromkeys(columns + extra)], start, size, count
    )
    if extra:
        unsplit.share_out(buckets, source)
    wanted, is_filling = (
        {name: buckets[name] for name in columns},
        size > unit and last == extent[1],
    )
    return Downsampled(start, size, count, wanted, extent, is_filling)


def next_rows(
    connection: sa.Connection, source: Series, columns: list[str], from_x: int
) -> tuple[packing.Rows, int] | None:
    """The next block of rows from ``from_x`` on, and where to go on from; None at the end."""
    if (first := first_x_from(connection, source, from_x)) is None:
        return None
    block = packing.block_of(source.axis)
    end = (first // block + 1) * block
    return read_rows(connection, source, columns, first, end - 1), end


def in_order(rows: packing.Rows, source: Series) -> Iterator[tuple[int, str, list[float]]]:
    """(x, lane, values) for each row."""
    names = list(source.lanes)
    for row in np.lexsort((rows.lane, rows.x)):
        yield int(rows.x[row]), names[rows.lane[row]], rows.values[:, row].tolist()


@dataclass(frozen=True)
class Span:
    """Seconds on the server's clock; None leaves that end open."""

    since: float | None = None
    until: float | None = None


@dataclass(frozen=True)
class Reading:
    lanes: list[str]
    times: Floats  # of each bucket; NaN for a bucket of steps that holds none
    steps: Ints | None  # each bucket's first
    columns: dict[str, Buckets]
    step_ranges: Ints | None = None  # each bucket's first and last that the series has reached


def read_span(
    connection: sa.Connection,
    attempt_key: int,
    kind: str,
    columns: list[str],
    span: Span,
    points: int,
) -> Reading | None:
    if (source := find_series(connection, attempt_key, kind)) is None:
        return None
    if len(source.lanes) > DETAILED_RANKS:
        points = min(points, max(WIDE_CELLS // len(source.lanes), FEWEST_POINTS))
    if source.axis != STEP_AXIS:
        first, last = (None if at is None else int(at * 1000) for at in (span.since, span.until))
        if (found := downsample(connection, source, columns, points, first, last)) is None:
            return None
        middles_ms = found.start + found.size * (np.arange(found.count) + 0.5)
        if found.is_filling:
            middles_ms[-1] = found.extent[1]
        return Reading(list(source.lanes), middles_ms / 1000, None, found.columns)
    if (steps := _steps_within(connection, source, span)) is None:
        return None
    found = downsample(connection, source, list({*columns, TIME_COLUMN}), points, *steps)
    if found is None:
        return None
    ends = found.columns[TIME_COLUMN]
    with np.errstate(invalid="ignore"):
        times = ends.total.sum(axis=1) / ends.count.sum(axis=1)
    if found.is_filling and ends.count[-1].any():
        times[-1] = ends.high[-1].max()
    firsts = found.start + found.size * np.arange(found.count)
    ranges = np.clip(np.column_stack([firsts, firsts + found.size - 1]), *found.extent)
    wanted = {column: found.columns[column] for column in columns}
    return Reading(list(source.lanes), times, firsts, wanted, ranges)


def _steps_within(
    connection: sa.Connection, source: Series, span: Span
) -> tuple[int | None, int | None] | None:
    """Narrows in on the steps through the rollups of their end times. None if there are none."""
    first = last = None
    if span == Span():
        return first, last
    since = -np.inf if span.since is None else span.since
    until = np.inf if span.until is None else span.until
    for _ in range(_SEARCH_ROUNDS):
        found = downsample(connection, source, [TIME_COLUMN], _SEARCH_POINTS, first, last)
        if found is None:
            return None
        ends = found.columns[TIME_COLUMN]
        overlaps = (ends.high.max(axis=1) >= since) & (ends.low.min(axis=1) <= until)
        inside = np.flatnonzero(overlaps & ends.count.any(axis=1))
        if not len(inside):
            return None
        first = found.start + int(inside[0]) * found.size
        last = found.start + (int(inside[-1]) + 1) * found.size - 1
        if found.size == 1 or len(inside) > found.count / 3:
            break
    return first, last


def means(buckets: Buckets) -> Floats:
    """Buckets by lanes, NaN where empty."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return buckets.total / buckets.count
