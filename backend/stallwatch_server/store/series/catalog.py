"""Gives series, lanes and columns their numbers, which never change and so can be cached."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store import bulk, locks
from stallwatch_server.store.database import RefusedError, insert_one, is_writing
from stallwatch_server.store.idle_cache import IdleCache
from stallwatch_server.store.schema import lanes, series
from stallwatch_server.store.series.packing import TIME_COLUMN, axis_of, is_wide, pack_positions

MAX_COLUMNS = 1024
MAX_KINDS = 64
_MAX_CACHED = 65_536  # more than all live runs have, or each commit would load them all again
_BY_KEY = sa.select(series).where(series.c.key == sa.bindparam("key"))
_LANE_COUNT = sa.select(sa.func.max(lanes.c.number) + 1).where(lanes.c.series_key == series.c.key)
_COUNTED = _BY_KEY.add_columns(_LANE_COUNT.scalar_subquery().label("lane_count"))
_ALL = sa.select(series).where(series.c.attempt_key == sa.bindparam("attempt_key"))
_BY_KIND = _ALL.where(series.c.kind == sa.bindparam("kind"))
_LANE_NAMES = (
    sa.select(lanes.c.name)
    .where(lanes.c.series_key == sa.bindparam("key"), lanes.c.number >= sa.bindparam("first"))
    .order_by(lanes.c.number)
)
_KINDS = sa.select(sa.func.count()).where(series.c.attempt_key == sa.bindparam("attempt_key"))
_SET_COLUMNS = series.update().where(series.c.key == sa.bindparam("own_key"))
_MANY_LANES = 256
_lanes: IdleCache[dict[str, int]] = IdleCache()  # as readers last saw them, where they are many


@dataclass
class Series:
    key: int
    attempt_key: int
    kind: str
    axis: str
    columns: dict[str, int]
    lanes: dict[str, int]
    # These move on as data comes and goes. Series are equal while their numbering is.
    folded_extent: tuple[int, int] | None = field(default=None, compare=False)  # x in the rollups
    raw_from: int = field(default=0, compare=False)  # retention has removed raw rows below this x
    finest_width: int = field(default=0, compare=False)  # and the rollups narrower than this
    stored_bytes: int = field(default=0, compare=False)

    @functools.cached_property
    def wide(self) -> set[int]:
        return {at for name, at in self.columns.items() if is_wide(self.kind, name)}


def series_by_key(connection: sa.Connection, key: int) -> Series:
    return _with_lanes(connection, connection.execute(_BY_KEY, {"key": key}).one())


def series_without_lanes(connection: sa.Connection, key: int) -> tuple[Series, int]:
    """With their count."""
    row = connection.execute(_COUNTED, {"key": key}).one()
    return _series(row, {}), row.lane_count or 0


def all_series_without_lanes(connection: sa.Connection, attempt_key: int) -> list[Series]:
    return [_series(row, {}) for row in connection.execute(_ALL, {"attempt_key": attempt_key})]


def find_series(
    connection: sa.Connection, attempt_key: int, kind: str, earlier: Series | None = None
) -> Series | None:
    """The lanes of an ``earlier`` state of it are not read again."""
    row = connection.execute(_BY_KIND, {"attempt_key": attempt_key, "kind": kind}).first()
    return None if row is None else _with_lanes(connection, row, earlier)


def _with_lanes(connection: sa.Connection, row: Any, earlier: Series | None = None) -> Series:
    is_same = earlier is not None and earlier.key == row.key
    numbers = earlier.lanes if earlier and is_same else _lanes.get(connection, row.key) or {}
    later = connection.execute(_LANE_NAMES, {"key": row.key, "first": len(numbers)}).scalars().all()
    if later:
        numbers = numbers | dict(zip(later, itertools.count(len(numbers))))
    if len(numbers) >= _MANY_LANES and not is_writing(connection):  # or it may be rolled back
        _lanes.put(connection, row.key, numbers, is_costly=True)
    return _series(row, numbers)


def _series(row: Any, numbers: dict[str, int]) -> Series:
    columns = {name: at for at, name in enumerate(row.columns)}
    extent = None if row.x_first is None else (row.x_first, row.x_last)
    place = (row.key, row.attempt_key, row.kind, row.axis)
    return Series(
        *place, columns, numbers, extent, row.raw_from, row.finest_width, row.stored_bytes
    )


class Catalog:
    def __init__(self) -> None:
        self._known: dict[tuple[int, str], Series] = {}
        self._current: set[tuple[int, str]] = set()  # loaded in this transaction
        self._places: dict[tuple[int, wire.Header], tuple[Series, bytes]] = {}

    def begin(self) -> None:
        """Between transactions, another server may have given out further numbers."""
        self._current.clear()

    def forget(self) -> None:
        """After a rollback, what that transaction loaded may name rows that do not exist."""
        for key in self._current:
            self._known.pop(key, None)
        self._places.clear()

    def place_of(
        self, connection: sa.Connection, attempt_key: int, header: wire.Header, lanes: list[str]
    ) -> tuple[Series, bytes, list[int]]:
        """The series for such tables, the packed positions of their columns, and the lanes'."""
        if (known := self._places.get((attempt_key, header))) is not None:
            try:
                return *known, list(map(known[0].lanes.__getitem__, lanes))
            except KeyError:
                pass
        columns = [*header.columns, *([TIME_COLUMN] if header.has_steps else [])]
        axis = axis_of(header)
        found = self.series_for(connection, attempt_key, header.kind, axis, lanes, columns)
        positions = pack_positions([found.columns[name] for name in columns])
        if len(self._places) >= _MAX_CACHED:
            self._places.clear()
        self._places[attempt_key, header] = found, positions
        return found, positions, [found.lanes[name] for name in lanes]

    def series_for(
        self,
        connection: sa.Connection,
        attempt_key: int,
        kind: str,
        axis: str,
        lane_names: Collection[str],
        columns: Collection[str],
    ) -> Series:
        """The series, created or extended so that it has these lanes and columns."""
        found = self._known.get((attempt_key, kind))
        complete = (
            found and found.lanes.keys() >= {*lane_names} and found.columns.keys() >= {*columns}
        )
        if found is None or not (complete or (attempt_key, kind) in self._current):
            self._current.add((attempt_key, kind))
            if len(self._known) >= _MAX_CACHED:
                self._known.clear()
            locks.lock_part(connection, locks.SERIES, attempt_key)
            found = find_series(connection, attempt_key, kind, found)
            found = self._known[attempt_key, kind] = found or _create(
                connection, attempt_key, kind, axis
            )
        if found.axis != axis:
            raise RefusedError(f"the series {kind!r} runs along {found.axis}, not {axis}")
        if new := [name for name in dict.fromkeys(lane_names) if name not in found.lanes]:
            if any("\0" in name for name in new):
                raise RefusedError("the name of a lane may not hold NUL")
            numbered = {name: number for number, name in enumerate(new, len(found.lanes))}
            found.lanes = found.lanes | numbered
            bulk.insert(connection, lanes, [(found.key, n, name) for name, n in numbered.items()])
        if new := [name for name in dict.fromkeys(columns) if name not in found.columns]:
            names = [*found.columns, *new]
            if len(names) > MAX_COLUMNS:
                raise RefusedError(f"the series {kind!r} has more than {MAX_COLUMNS} columns")
            found = replace(found, columns={name: at for at, name in enumerate(names)})
            self._known[attempt_key, kind] = found
            connection.execute(_SET_COLUMNS, {"own_key": found.key, "columns": names})
        return found


def _create(connection: sa.Connection, attempt_key: int, kind: str, axis: str) -> Series:
    if connection.execute(_KINDS, {"attempt_key": attempt_key}).scalar_one() >= MAX_KINDS:
        raise RefusedError(f"a run has at most {MAX_KINDS} kinds of series")
    row = {"attempt_key": attempt_key, "kind": kind, "axis": axis, "columns": []}
    return Series(insert_one(connection, series.insert(), row), attempt_key, kind, axis, {}, {})
