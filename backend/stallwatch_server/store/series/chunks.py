"""Writing and reading raw rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from stallwatch_server.store.database import insert_all
from stallwatch_server.store.schema import chunks, rollups, series, unfolded_chunks
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.catalog import Catalog, Series, series_by_key
from stallwatch_server.store.series.packing import Ints, PackedTable, TableHeader

PACKED = (chunks.c.x_first, chunks.c.data)
_OWN = chunks.c.series_key == sa.bindparam("key")
_IN_RANGE = sa.select(*PACKED).where(
    chunks.c.x_first.between(sa.bindparam("block"), sa.bindparam("last")),
    chunks.c.x_last >= sa.bindparam("first"),
)
_OVERLAPPING = _IN_RANGE.where(_OWN)
# The sum keeps the planner on the short queue, and off the index of all the series' chunks.
_UNFOLDED = _IN_RANGE.where(
    chunks.c.series_key + 0 == sa.bindparam("key"), chunks.c.key.in_(sa.select(unfolded_chunks))
)
_LATEST = sa.select(sa.func.max(chunks.c.x_first)).where(_OWN).correlate(None).scalar_subquery()
_EXTENT = sa.select(
    sa.select(sa.func.min(chunks.c.x_first)).where(_OWN).scalar_subquery(),
    sa.select(sa.func.max(chunks.c.x_last))
    .where(_OWN, chunks.c.x_first >= _LATEST - _LATEST % sa.bindparam("block"))
    .scalar_subquery(),
)


_Pending = list[
    tuple[int, float, str, bytes]
]  # of tables: the sender, its origin, the lane, the rows


class ChunkWriter:
    """Collects the rows of one transaction, to store each series' in as few chunks as it can."""

    def __init__(self, connection: sa.Connection, catalog: Catalog, now: float) -> None:
        catalog.begin()
        self._now = now
        self._connection = connection
        self._catalog = catalog
        self._pending: defaultdict[tuple[int, TableHeader], _Pending] = defaultdict(list)

    def add(self, process_key: int, attempt_key: int, origin_at: float, table: PackedTable) -> None:
        """``origin_at`` is when the table's ``at_s`` was zero."""
        header, lane, rows = table
        self._pending[attempt_key, header].append((process_key, origin_at, lane, rows))

    def flush(self) -> None:
        by_header, self._pending = self._pending, defaultdict(list)
        self._insert(
            [row for key, pending in by_header.items() for row in self._pack(*key, pending)]
        )

    def move(self, process_key: int, old_attempt_key: int, new_attempt_key: int) -> None:
        """Take a process's rows along to its new attempt."""
        self.flush()
        connection = self._connection
        in_old_attempt = sa.select(series.c.key).where(series.c.attempt_key == old_attempt_key)
        for key in connection.execute(in_old_attempt).scalars().all():
            old, own = series_by_key(connection, key), chunks.c.series_key == key
            holding = [
                chunk
                for chunk in connection.execute(sa.select(chunks.c.key, *PACKED).where(own))
                if process_key in packing.unpack([chunk[1:]], [packing.SENDER]).values
            ]
            for chunk in holding:
                connection.execute(chunks.delete().where(chunks.c.key == chunk.key))
            if holding:
                self._divide([chunk[1:] for chunk in holding], old, process_key, new_attempt_key)
                _unfold(connection, key)

    def _divide(
        self, packed: list[packing.Chunk], old: Series, process_key: int, new_attempt_key: int
    ) -> None:
        found = packing.unpack(packed, [packing.SENDER, *old.columns.values()])
        senders, rows = found.values[0].astype(np.int64), found.values[1:]
        mine, columns, names = senders == process_key, list(old.columns), list(old.lanes)
        staying = packing.Rows(found.lane, found.x, rows).where(~mine)
        self._insert(list(self._chunks_of(old, columns, staying, senders[~mine])))
        lanes = [names[number] for number in found.lane[mine]]
        new = self._catalog.series_for(
            self._connection, new_attempt_key, old.kind, old.axis, lanes, columns
        )
        numbers = np.array([new.lanes[name] for name in lanes])
        leaving = packing.Rows(numbers, found.x[mine], rows[:, mine])
        self._insert(list(self._chunks_of(new, columns, leaving, senders[mine])))

    def _pack(
        self, attempt_key: int, header: TableHeader, pending: _Pending
    ) -> Iterator[dict[str, Any]]:
        senders, origins_at, names, parts = zip(*pending, strict=True)
        kind, axis, _ = header
        width = 1 + (axis == packing.STEP_AXIS) + len(header.columns)
        cells = np.frombuffer(b"".join(parts)).reshape(-1, width).T
        counts = np.array(list(map(len, parts))) // (width * cells.itemsize)
        times = np.repeat(origins_at, counts) + cells[0]
        columns = dict(zip(header.columns, cells[-len(header.columns) :], strict=True))
        x = times * 1000
        if axis == packing.STEP_AXIS:
            x, columns[packing.TIME_COLUMN] = cells[1], times
        target = self._catalog.series_for(self._connection, attempt_key, kind, axis, names, columns)
        lanes = np.repeat([target.lanes[name] for name in names], counts)
        rows = packing.Rows(lanes, x.astype(np.int64), np.array(list(columns.values())))
        return self._chunks_of(target, list(columns), rows, np.repeat(senders, counts))

    def _chunks_of(
        self, target: Series, columns: Sequence[str], rows: packing.Rows, senders: Ints
    ) -> Iterator[dict[str, Any]]:
        positions = [target.columns[name] for name in columns]
        for first, last, data in packing.pack(rows, senders, positions, target.wide, target.axis):
            place = {"series_key": target.key, "x_first": first, "x_last": last}
            yield {**place, "stored_at": self._now, "data": data}

    def _insert(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            keys = insert_all(self._connection, chunks, rows)
            self._connection.execute(unfolded_chunks.insert(), [{"chunk_key": key} for key in keys])


def _unfold(connection: sa.Connection, series_key: int) -> None:
    connection.execute(rollups.delete().where(rollups.c.series_key == series_key))
    uncounted = {"x_first": None, "x_last": None, "stored_bytes": 0}
    connection.execute(series.update().where(series.c.key == series_key).values(uncounted))
    folded = sa.select(chunks.c.key).where(
        chunks.c.series_key == series_key, chunks.c.key.not_in(sa.select(unfolded_chunks))
    )
    connection.execute(unfolded_chunks.insert().from_select(["chunk_key"], folded))


def read_rows(
    connection: sa.Connection,
    source: Series,
    columns: list[str],
    first: int = 0,
    last: int = 2**62,
    *,
    only_unfolded: bool = False,
) -> packing.Rows:
    """Every row of the chunks that reach into this range of x. An unknown column is all NaN."""
    block = packing.block_of(source.axis)
    span = {"key": source.key, "block": first // block * block, "first": first, "last": last}
    found = connection.execute(_UNFOLDED if only_unfolded else _OVERLAPPING, span).all()
    return packing.unpack(found, [source.columns.get(name, -1) for name in columns])


def raw_extent(connection: sa.Connection, source: Series) -> tuple[int, int] | None:
    """The first and last x that have raw rows."""
    place = {"key": source.key, "block": packing.block_of(source.axis)}
    first, last = connection.execute(_EXTENT, place).one()
    return None if first is None else (first, last)
