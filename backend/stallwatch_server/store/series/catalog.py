"""Gives series, lanes and columns their numbers, which never change and so can be cached."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from stallwatch_server.store.database import RefusedError, insert_one
from stallwatch_server.store.schema import lanes, series
from stallwatch_server.store.series.packing import is_wide

MAX_COLUMNS = 1024
MAX_KINDS = 64
_MAX_CACHED = 65_536  # more than all live runs have, or each commit would load them all again
_BY_KEY = sa.select(series).where(series.c.key == sa.bindparam("key"))
_BY_KIND = sa.select(series).where(
    series.c.attempt_key == sa.bindparam("attempt_key"), series.c.kind == sa.bindparam("kind")
)
_LANE_NAMES = (
    sa.select(lanes.c.name)
    .where(lanes.c.series_key == sa.bindparam("key"))
    .order_by(lanes.c.number)
)


@dataclass
class Series:
    key: int
    kind: str
    axis: str
    columns: dict[str, int]
    lanes: dict[str, int]
    # These move on as data comes and goes. Series are equal while their numbering is.
    folded_extent: tuple[int, int] | None = field(default=None, compare=False)  # x in the rollups
    raw_from: int = field(default=0, compare=False)  # retention has removed raw rows below this x
    finest_width: int = field(default=0, compare=False)  # and the rollups narrower than this

    @property
    def wide(self) -> set[int]:
        return {at for name, at in self.columns.items() if is_wide(self.kind, name)}


def series_by_key(connection: sa.Connection, key: int) -> Series:
    return _with_lanes(connection, connection.execute(_BY_KEY, {"key": key}).one())


def find_series(connection: sa.Connection, attempt_key: int, kind: str) -> Series | None:
    row = connection.execute(_BY_KIND, {"attempt_key": attempt_key, "kind": kind}).first()
    return None if row is None else _with_lanes(connection, row)


def _with_lanes(connection: sa.Connection, row: Any) -> Series:
    names = connection.execute(_LANE_NAMES, {"key": row.key}).scalars().all()
    numbers = dict(zip(names, itertools.count()))
    columns = {name: at for at, name in enumerate(row.columns)}
    extent = None if row.x_first is None else (row.x_first, row.x_last)
    return Series(
        row.key, row.kind, row.axis, columns, numbers, extent, row.raw_from, row.finest_width
    )


class Catalog:
    def __init__(self) -> None:
        self._known: dict[tuple[int, str], Series] = {}
        self._current: set[tuple[int, str]] = set()  # loaded in this transaction

    def begin(self) -> None:
        """Between transactions, another server may have given out further numbers."""
        self._current.clear()

    def forget(self) -> None:
        """After a rollback, the cache may name rows that do not exist."""
        self._known.clear()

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
                self.forget()
            found = find_series(connection, attempt_key, kind)
            found = self._known[attempt_key, kind] = found or _create(
                connection, attempt_key, kind, axis
            )
        if found.axis != axis:
            raise RefusedError(f"the series {kind!r} runs along {found.axis}, not {axis}")
        if new := [name for name in dict.fromkeys(lane_names) if name not in found.lanes]:
            numbered = {name: number for number, name in enumerate(new, len(found.lanes))}
            found.lanes |= numbered
            rows = [{"series_key": found.key, "number": n, "name": s} for s, n in numbered.items()]
            connection.execute(lanes.insert(), rows)
        if new := [name for name in columns if name not in found.columns]:
            names = [*found.columns, *new]
            if len(names) > MAX_COLUMNS:
                raise RefusedError(f"the series {kind!r} has more than {MAX_COLUMNS} columns")
            found.columns = {name: at for at, name in enumerate(names)}
            connection.execute(
                series.update().where(series.c.key == found.key).values(columns=names)
            )
        return found


def _create(connection: sa.Connection, attempt_key: int, kind: str, axis: str) -> Series:
    kinds = sa.select(sa.func.count()).where(series.c.attempt_key == attempt_key)
    if connection.execute(kinds).scalar_one() >= MAX_KINDS:
        raise RefusedError(f"a run has at most {MAX_KINDS} kinds of series")
    insert = series.insert().values(attempt_key=attempt_key, kind=kind, axis=axis, columns=[])
    return Series(insert_one(connection, insert), kind, axis, {}, {})
