"""The latest rows of an attempt's series, and their longer history, read when a rule asks.

Reading five minutes of 1,024 lanes twice a second would take more than a core. So the rows stay
in memory while they are asked for, and only the chunks that arrived since are read.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from stallwatch._core import pacing
from stallwatch._core.lanes import natural_order
from stallwatch_server.snapshot import TIME_SPAN_S, ColumnName, Window
from stallwatch_server.store.idle_cache import IdleCache
from stallwatch_server.store.schema import chunks, rollups, series
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import Series, find_series
from stallwatch_server.store.series.chunks import PACKED, raw_extent, read_rows
from stallwatch_server.store.series.parcels import waiting_rows
from stallwatch_server.store.series.rollups import WIDTHS, widths_of

T = TypeVar("T")

MIN_STEPS = 256
HALVED_FROM_LANES = 8192  # beyond these half as many will do, unless they are very short
STEP_SPAN_S = 60.0  # of short steps, if they fit in MAX_CELLS
MAX_CELLS = 65_536  # lanes times steps
# Very short steps get more cells, to span what the rules need. A server takes in no more than this.
LEAST_SPAN_S, MOST_CELLS = 18.0, 2**20
MAX_BUCKETS = 128
_CHUNKS_AT_ONCE, _ROWS_AT_ONCE = 64, 2**18

_NEWEST = sa.select(sa.func.max(chunks.c.key))
# The sum keeps the planner on the primary key, which skips all the older chunks.
_SINCE = (
    sa.select(*PACKED)
    .where(chunks.c.series_key + 0 == sa.bindparam("key"), chunks.c.key > sa.bindparam("after"))
    .order_by(chunks.c.key)
)
_KINDS = sa.select(series.c.kind).where(series.c.attempt_key == sa.bindparam("key"))
_AT_WIDTH = [rollups.c[name] == sa.bindparam(name) for name in ("series_key", "width", "column")]
_LAST_BUCKETS = (
    sa.select(rollups.c.bucket)
    .where(*_AT_WIDTH)
    .order_by(rollups.c.bucket.desc())
    .limit(MAX_BUCKETS + 1)
)
_BUCKETS_FROM = sa.select(rollups.c.bucket, rollups.c.data).where(
    *_AT_WIDTH, rollups.c.bucket >= sa.bindparam("first")
)


class _Lazy(Mapping[Any, T]):
    """Its keys are the names that agents sent, which may be more than this server knows."""

    def __init__(self, names: Callable[[], list[str]], load: Callable[[str], T]) -> None:
        self._list_names, self._load = names, load
        self._loaded: dict[str, T] = {}

    @cached_property
    def _names(self) -> list[str]:
        return self._list_names()

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            if name not in self._names:
                raise KeyError(name)
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class AttemptSeries:
    """Mappings by kind of series. They read from the connection, so it must still be open."""

    def __init__(
        self, connection: sa.Connection, attempt_key: int, world_size: int, paced_s: int
    ) -> None:
        def kinds() -> list[str]:
            return list(connection.scalars(_KINDS, {"key": attempt_key}))

        def source(kind: str) -> Series:
            if (found := find_series(connection, attempt_key, kind)) is None:
                raise KeyError(kind)
            return found

        sources = _Lazy(kinds, source)
        is_wide = world_size > pacing.DETAILED_RANKS
        self.windows = _Lazy(
            lambda: list(sources),
            lambda k: replace(_latest(connection, sources[k], is_wide), paced_s=paced_s),
        )
        self.history = _Lazy(lambda: list(sources), lambda k: _history(connection, sources[k]))


@lru_cache(maxsize=256)
def _in_order(lanes: tuple[str, ...]) -> list[str]:
    return sorted(lanes, key=natural_order)


def window_steps(step_s: float, lanes: int) -> int:
    usual = min(math.ceil(STEP_SPAN_S / step_s), MAX_CELLS // lanes)
    needed = min(math.ceil(LEAST_SPAN_S / step_s), max(MOST_CELLS // lanes, MIN_STEPS))
    return max(_fewest_steps(lanes), usual, needed)


def _fewest_steps(lanes: int) -> int:
    return MIN_STEPS // 2 if lanes > HALVED_FROM_LANES else MIN_STEPS


def _spread(readings: packing.Floats, first_s: int, end_s: int) -> packing.Floats:
    """A cell for each second, from readings that each stand for several."""
    return readings.take(np.arange(first_s, end_s) // pacing.WIDE_READING_S, axis=1)


@dataclass(frozen=True, kw_only=True)
class _SpreadWindow(Window):
    readings: Mapping[ColumnName, packing.Floats]

    def last(self, name: ColumnName, count: int) -> packing.Floats:
        if name not in self.readings:
            return super().last(name, count)
        return _spread(self.readings[name], max(len(self.x) - count, 0), len(self.x))


class _Tail:
    """The end of one series, on a grid with a cell for each lane and each step or reading."""

    def __init__(self, source: Series, is_wide: bool) -> None:
        """A wide run's readings are each of several seconds, and its cells as narrow as stored."""
        self.source, self.is_wide = source, is_wide
        self._lanes = _in_order(tuple(source.lanes))
        self._row_of_lane = np.argsort([source.lanes[name] for name in self._lanes])
        by_step = source.axis == packing.STEP_AXIS
        self._slot = pacing.WIDE_READING_S if is_wide and not by_step else 1  # steps or seconds
        self._unit = packing.unit_of(source.axis) * self._slot
        self._length = _fewest_steps(len(self._lanes)) if by_step else TIME_SPAN_S // self._slot
        self._types = [
            np.float32 if is_wide and at not in source.wide else np.float64
            for at in source.columns.values()
        ]
        self._clear()
        self._read_to: list[int] = []

    def catch_up(self, connection: sa.Connection) -> None:
        newest = connection.execute(_NEWEST).scalar() or 0
        if not self._read_to:
            self._read_afresh(connection)
        else:
            positions = list(self.source.columns.values())
            since = {"key": self.source.key, "after": self._read_to[0]}
            for packed in connection.execute(_SINCE, since).partitions(_CHUNKS_AT_ONCE):
                self._add(packing.unpack(packed, positions))
            for rows in waiting_rows(connection, self.source, positions):
                self._add(rows)
        # Two servers on one PostgreSQL commit keys out of order, so there reads overlap.
        overlap = [] if connection.dialect.name == "sqlite" else self._read_to[-1:]
        self._read_to = [*overlap, newest]
        wanted = self._wanted_length()
        if wanted > 1.5 * self._length or wanted < self._length / 2:
            self._length = wanted
            self._read_afresh(connection)

    def window(self) -> Window:
        first, slot = max(self._first, self._end - self._length), self._slot
        cells = [grid[:, first - self._origin : self._end - self._origin] for grid in self._grids]
        for view in cells:
            view.flags.writeable = False
        columns: dict[Any, packing.Floats] = dict(zip(self.source.columns, cells, strict=True))
        x = np.arange(first * slot, self._last_x + 1, dtype=np.float64)
        if slot == 1:
            return Window(self._lanes, x, columns)
        spread = _Lazy(lambda: list(columns), lambda name: _spread(columns[name], 0, len(x)))
        return _SpreadWindow(self._lanes, x, spread, readings=columns)

    def _wanted_length(self) -> int:
        if self.source.axis != packing.STEP_AXIS or self._end - self._first < self._length:
            return self._length
        times = self.window().column(packing.TIME_COLUMN)
        span_s = np.fmax.reduce(times, axis=None) - np.fmin.reduce(times, axis=None)
        return window_steps(float(np.fmax(span_s, 1e-3)) / self._length / 1.5, len(self._lanes))

    def _clear(self) -> None:
        self._grids: list[Any] = [np.empty((len(self._lanes), 0), kind) for kind in self._types]
        self._origin = self._first = self._end = self._room = 0  # in slots
        self._last_x = -1  # in steps or seconds

    def _read_afresh(self, connection: sa.Connection) -> None:
        self._clear()
        if (extent := raw_extent(connection, self.source)) is None:
            return
        first, columns = extent[1] - self._length * self._unit, list(self.source.columns)
        # The newest first, so that the grid never moves. In parts, which bounds the memory.
        stride = max(_ROWS_AT_ONCE // len(self._lanes), 1) * self._unit
        for last in range(extent[1], max(first, extent[0]) - 1, -stride):
            start = max(last - stride + 1, first)
            self._add(read_rows(connection, self.source, columns, start, last))

    def _add(self, rows: packing.Rows) -> None:
        if not len(rows.x):
            return
        x = rows.x // self._unit
        end = max(self._end, int(x.max()) + 1)
        start = end - self._length
        if end > self._origin + self._room:
            self._room = self._length * 9 // 8
            for at, old in enumerate(self._grids):
                # A new array, so that windows already handed out stay as they are.
                self._grids[at] = grid = np.full((len(old), self._room), np.nan, old.dtype)
                kept = old[:, start - self._origin : self._end - self._origin]
                grid[:, : kept.shape[1]] = kept
            self._origin = start
        self._first = min(self._first, int(x.min())) if self._end else int(x.min())
        self._end = end
        self._last_x = max(self._last_x, int(rows.x.max()) * self._slot // self._unit)
        # A lane newer than ``source`` makes the next look start afresh.
        inside = (x >= start) & (rows.lane < len(self._lanes))
        places = self._row_of_lane[rows.lane[inside]] * self._room + x[inside] - self._origin
        for grid, values in zip(self._grids, rows.values[:, inside], strict=True):
            known = ~np.isnan(values)  # a row may come in parts
            grid.ravel()[places[known]] = values[known]


_tails: IdleCache[_Tail] = IdleCache()
_tails_lock = threading.Lock()


def _latest(connection: sa.Connection, source: Series, is_wide: bool) -> Window:
    with _tails_lock:
        tail = _tails.get(connection, source.key)
        if tail is None or (tail.source, tail.is_wide) != (source, is_wide):
            tail = _Tail(source, is_wide)
        _tails.put(connection, source.key, None)  # one that fails to catch up is not kept
        tail.catch_up(connection)
        _tails.put(connection, source.key, tail, is_wide)
        return tail.window()


def _history(connection: sa.Connection, source: Series) -> Window:
    """From the rollups alone, so it lags by a few seconds."""
    lanes = _in_order(tuple(source.lanes))
    for width in widths_of(source) or WIDTHS:
        place = {"series_key": source.key, "width": width, "column": 0}
        numbers = connection.scalars(_LAST_BUCKETS, place).all()[::-1]
        if len(numbers) <= MAX_BUCKETS:
            break
    slot_of = {number: slot for slot, number in enumerate(numbers)}

    def load(name: str, figure: Callable[[Buckets], packing.Floats]) -> packing.Floats:
        """A few buckets at a time: all four figures of a wide run would fill the memory."""
        cells, is_wide = (
            np.full((len(lanes), len(numbers)), np.nan),
            source.columns[name] in source.wide,
        )
        own = {**place, "column": source.columns[name], "first": min(numbers, default=0)}
        for part in connection.execute(_BUCKETS_FROM, own).partitions(
            _ROWS_AT_ONCE // len(lanes) + 1
        ):
            stored = [(slot_of[number], data) for number, data in part if number in slot_of]
            buckets = Buckets.empty(len(stored), len(lanes))
            for row, (_, data) in enumerate(stored):
                buckets.set_packed(row, 0, data, is_wide)
            values = np.where(buckets.count > 0, figure(buckets), np.nan)
            cells[:, [slot for slot, _ in stored]] = values.T[order]
        return cells

    def names() -> list[str]:
        return list(source.columns)

    order, x = [source.lanes[name] for name in lanes], np.array(numbers, np.float64) * width
    means = _Lazy(names, lambda name: load(name, lambda b: b.total / np.maximum(b.count, 1)))
    return Window(lanes, x, means, _Lazy(names, lambda name: load(name, lambda b: b.low)))
