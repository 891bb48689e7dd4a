"""Writing raw rows, as chunks or as parcels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store import bulk, locks, schema
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.schema import chunks, rollups, series, unfolded_chunks
from stallwatch_server.store.series import packing, parcels
from stallwatch_server.store.series.catalog import (
    Catalog,
    Series,
    all_series_without_lanes,
    series_by_key,
)
from stallwatch_server.store.series.chunks import PACKED
from stallwatch_server.store.series.packing import Ints, PackedTable

# In a commit with so many attempts, each one that has fewer bytes of rows gets a parcel.
CROWD_ATTEMPTS, PARCEL_BYTES = 8, 2**15

_Table = tuple[int, float, str, bytes]  # its sender, its origin, its lane and its rows
_Chunk = tuple[int, int, int, float, bytes]  # its row in the database, without the key


class ChunkWriter:
    """Collects the rows of one transaction, to store each series' in as few chunks as it can."""

    def __init__(self, connection: sa.Connection, catalog: Catalog, now: float) -> None:
        catalog.begin()
        self._now = now
        self._connection = connection
        self._catalog = catalog
        self._pending: defaultdict[int, defaultdict[wire.Header, list[_Table]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(
        self, process_key: int, attempt_key: int, origin_at: float, tables: Iterable[PackedTable]
    ) -> None:
        """``origin_at`` is when the tables' ``at_s`` was zero."""
        pending = self._pending[attempt_key]
        for header, lane, rows in tables:
            pending[header].append((process_key, origin_at, lane, rows))

    def flush(self) -> None:
        by_attempt = sorted(item for item in self._pending.items() if item[1])
        self._pending.clear()
        parts: defaultdict[wire.Header, list[bytes]] = defaultdict(list)
        new_chunks: list[_Chunk] = []
        new_parcels, pieces_of = [], {}
        for attempt_key, by_header in by_attempt:
            pieces, size_bytes = [], 0
            for header, tables in by_header.items():
                senders, origins_at, names, rows = zip(*tables, strict=True)
                place = self._catalog.place_of(self._connection, attempt_key, header, [*names])
                target, positions, lanes = place
                pieces.append(
                    (target, positions, [*zip(senders, origins_at, lanes, rows, strict=True)])
                )
                parts[header] += rows
                size_bytes += sum(map(len, rows))
            if len(by_attempt) >= CROWD_ATTEMPTS and size_bytes < PARCEL_BYTES:
                data = parcels.encode([(target.key, at, own) for target, at, own in pieces])
                new_parcels.append((attempt_key, self._now, data))
            else:
                pieces_of[attempt_key] = pieces
        for header, own_parts in parts.items():
            _check_axes(header, b"".join(own_parts))
        for pieces in pieces_of.values():
            for piece in pieces:
                new_chunks += _chunks_of_piece(*piece, self._now)
        bulk.append(self._connection, schema.parcels, new_parcels)
        _insert(self._connection, new_chunks)

    def move(self, process_key: int, old_attempt_key: int, new_attempt_key: int) -> None:
        """Take a process's rows along to its new attempt."""
        self.flush()
        connection = self._connection
        while unpack_parcels(connection, old_attempt_key):
            pass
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
        lanes = [names[number] for number in found.lane[mine]]
        new = self._catalog.series_for(
            self._connection, new_attempt_key, old.kind, old.axis, lanes, columns
        )
        numbers = np.array([new.lanes[name] for name in lanes])
        leaving = packing.Rows(numbers, found.x[mine], rows[:, mine])
        for target, own, by in ((old, staying, senders[~mine]), (new, leaving, senders[mine])):
            positions = [target.columns[name] for name in columns]
            _insert(self._connection, list(_chunks_of(target, positions, own, by, self._now)))


def unpack_parcels(connection: sa.Connection, attempt_key: int) -> Sequence[int]:
    """Turns the attempt's oldest parcels into chunks, and returns the keys of those."""
    locks.lock_part(connection, locks.SERIES, attempt_key)
    by_series, stored_at = parcels.take(connection, attempt_key)
    made: list[_Chunk] = []
    for target in all_series_without_lanes(connection, attempt_key):  # a purge may have taken some
        for positions, tables in by_series.get(target.key, {}).items():
            made += _chunks_of_piece(target, positions, tables, stored_at)
    return _insert(connection, made)


def _check_axes(header: wire.Header, rows: bytes) -> None:
    """Decoding has not looked into the rows that came packed."""
    cells = np.frombuffer(rows, "<f8").reshape(-1, packing.row_bytes(header) // 8)
    axes = cells[:, : 1 + header.has_steps]
    limits = (wire.MAX_SECONDS, wire.MAX_COUNT)[: axes.shape[1]]
    if not ((axes >= 0) & (axes <= limits)).all():
        raise RefusedError(f"a row of {header.kind!r} has an at_s or a step that is out of range")


def _chunks_of_piece(
    target: Series, packed: bytes, tables: list[tuple[int, float, int, bytes]], now: float
) -> Iterator[_Chunk]:
    positions = packing.positions_in(packed)
    return _chunks_of(target, positions, *packing.rows_of(tables, target.axis, len(positions)), now)


def _chunks_of(
    target: Series, positions: Sequence[int], rows: packing.Rows, senders: Ints, now: float
) -> Iterator[_Chunk]:
    for first, last, data in packing.pack(rows, senders, positions, target.wide, target.axis):
        yield target.key, first, last, now, data


def _insert(connection: sa.Connection, rows: list[_Chunk]) -> Sequence[int]:
    keys = bulk.append(connection, chunks, rows)
    bulk.insert(connection, unfolded_chunks, [(key,) for key in keys])
    return keys


def _unfold(connection: sa.Connection, series_key: int) -> None:
    connection.execute(rollups.delete().where(rollups.c.series_key == series_key))
    uncounted = {"x_first": None, "x_last": None, "stored_bytes": 0}
    connection.execute(series.update().where(series.c.key == series_key).values(uncounted))
    folded = sa.select(chunks.c.key).where(
        chunks.c.series_key == series_key, chunks.c.key.not_in(sa.select(unfolded_chunks))
    )
    connection.execute(unfolded_chunks.insert().from_select(["chunk_key"], folded))
