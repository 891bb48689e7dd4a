"""Minimum, maximum, sum and count of each column over buckets of x, packed across lanes.

Ingest only queues chunks. They are folded in a few seconds later, many at a time, so that a
bucket is rewritten once for all ranks. Readers add the chunks that are still queued.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from stallwatch_server.store import bulk, locks
from stallwatch_server.store.schema import (
    chunks,
    parcels,
    processes,
    rollups,
    series,
    unfolded_chunks,
)
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import Series, series_without_lanes
from stallwatch_server.store.series.chunks import PACKED, read_rows
from stallwatch_server.store.series.writing import unpack_parcels

WIDTHS = (16, 64, 256, 1024, 4096, 16384, 65536)  # in units of the series' axis
FOLD_LIMIT_CHUNKS, FOLD_LIMIT_BYTES = 4096, 16 * 2**20
ROW_BYTES = 80  # about what a row takes beside its data: its other columns and its index entry
_MAX_LANES_AT_ONCE = 2**14  # counting each column's; more would not fit the CPU's cache
_MAX_VALUES_AT_ONCE = 2**17  # folding takes several times their memory
_STORED = bulk.Statement(
    list(rollups.primary_key),
    'SELECT r.width, r."column", r.bucket, r.data FROM incoming AS i CROSS JOIN rollups AS r '
    "WHERE r.series_key = i.series_key AND r.width = i.width "
    'AND r."column" = i."column" AND r.bucket = i.bucket',
)
_OVERWRITE = bulk.upsert(rollups)
_BETWEEN = sa.select(rollups.c.bucket, rollups.c.data).where(
    *(rollups.c[name] == sa.bindparam(name) for name in ("series_key", "width", "column")),
    rollups.c.bucket.between(sa.bindparam("first"), sa.bindparam("last")),
)
_ACCOUNT = (
    series.update()
    .where(series.c.key == sa.bindparam("own_key"))
    .values(
        x_first=sa.bindparam("first"),
        x_last=sa.bindparam("last"),
        stored_bytes=series.c.stored_bytes + sa.bindparam("grown"),
    )
)
_CHOSEN = unfolded_chunks.c.chunk_key.in_(sa.bindparam("keys", expanding=True))
_STILL_QUEUED = (
    sa.select(chunks.c.key, chunks.c.series_key, *PACKED).join(unfolded_chunks).where(_CHOSEN)
)
_COUNT_QUEUED = sa.select(sa.func.count()).where(_CHOSEN)
_STATE = sa.select(series.c.stored_bytes, series.c.finest_width).where(
    series.c.key == sa.bindparam("own_key")
)
_DEQUEUE = unfolded_chunks.delete().where(_CHOSEN)


class Queued(NamedTuple):
    key: int
    attempt_key: int
    series_key: int
    size_bytes: int


def widths_of(source: Series) -> list[int]:
    """Those that retention has left, finest first."""
    return [width for width in WIDTHS if width >= source.finest_width]


def queued_chunks(
    connection: sa.Connection, limit: int, process_keys: Collection[int] | None = None
) -> list[Queued]:
    """The oldest first; with ``process_keys``, only those of their attempts."""
    oldest = sa.select(unfolded_chunks).order_by("chunk_key").limit(limit)
    if process_keys is not None:
        theirs = sa.select(processes.c.attempt_key).where(processes.c.key.in_(process_keys))
        own = chunks.c.key == unfolded_chunks.c.chunk_key, series.c.attempt_key.in_(theirs)
        oldest = oldest.where(
            sa.select(chunks.c.key).join(series).where(*own).correlate(unfolded_chunks).exists()
        )
    found = sa.select(chunks.c.key, series.c.attempt_key, series.c.key).join(series)
    found = found.add_columns(sa.func.length(chunks.c.data))
    return sorted(map(Queued._make, connection.execute(found.where(chunks.c.key.in_(oldest)))))


def fitting(queued: Sequence[Queued]) -> list[int]:
    """The keys of as many of the first as one write should take."""
    bytes_before = np.cumsum([0, *(chunk.size_bytes for chunk in queued[:FOLD_LIMIT_CHUNKS])])
    count = min(int(np.searchsorted(bytes_before, FOLD_LIMIT_BYTES)), FOLD_LIMIT_CHUNKS)
    return [chunk.key for chunk in queued[:count]]


def fold(connection: sa.Connection, process_keys: Collection[int] | None = None) -> bool:
    """Count the oldest rows into the rollups, and say whether to call again."""
    waiting = sa.select(parcels.c.attempt_key).distinct()
    if process_keys is not None:
        theirs = sa.select(processes.c.attempt_key).where(processes.c.key.in_(process_keys))
        waiting = waiting.where(parcels.c.attempt_key.in_(theirs))
    for attempt_key in connection.scalars(waiting).all():
        unpack_parcels(connection, attempt_key)
    queued = queued_chunks(connection, FOLD_LIMIT_CHUNKS + 1, process_keys)
    _fold_chunks(connection, keys := fitting(queued))
    return len(keys) < len(queued)


class Folded(NamedTuple):
    """What some chunks of one series make of its rollups, as these were in ``before``."""

    keys: list[int]
    before: tuple[Any, ...]
    rows: list[tuple[Any, ...]]
    account: dict[str, int]


def work_out(connection: sa.Connection, keys: list[int]) -> list[Folded]:
    """It only reads, so that the writer need not wait for it. Only what is still queued counts."""
    by_series: dict[int, dict[int, packing.Chunk]] = {}
    for key, series_key, first, data in connection.execute(_STILL_QUEUED, {"keys": keys}).all():
        by_series.setdefault(series_key, {})[key] = first, data
    return [_work_out_series(connection, *item) for item in sorted(by_series.items())]


def save(connection: sa.Connection, attempt_key: int, folded: Folded) -> None:
    locks.lock_part(connection, locks.SERIES, attempt_key)
    state = connection.execute(_STATE, {"own_key": folded.account["own_key"]}).first()
    queued = connection.scalar(_COUNT_QUEUED, {"keys": folded.keys})
    if (state, queued) == (folded.before, len(folded.keys)):
        _save(connection, folded)
    else:  # retention or another fold came in between
        _fold_chunks(connection, folded.keys)


def fold_parcels(connection: sa.Connection, attempt_key: int) -> None:
    _fold_chunks(connection, list(unpack_parcels(connection, attempt_key)))


def _fold_chunks(connection: sa.Connection, keys: list[int]) -> None:
    for folded in work_out(connection, keys):
        _save(connection, folded)


def _save(connection: sa.Connection, folded: Folded) -> None:
    connection.execute(_DEQUEUE, {"keys": folded.keys})
    _OVERWRITE.run(connection, folded.rows)
    connection.execute(_ACCOUNT, folded.account)


def _work_out_series(
    connection: sa.Connection, series_key: int, packed: dict[int, packing.Chunk]
) -> Folded:
    target, lanes = series_without_lanes(connection, series_key)
    rows = packing.unpack(packed.values(), list(target.columns.values()))
    known = np.flatnonzero(np.isfinite(rows.values).any(axis=1)).tolist()
    grown_bytes = sum(ROW_BYTES + len(data) for _, data in packed.values())
    together = max(min(_MAX_LANES_AT_ONCE // lanes, _MAX_VALUES_AT_ONCE // len(rows.x)), 1)
    updated = []
    for start in range(0, len(known), together):
        columns = known[start : start + together]
        some, replaced_bytes = _fold_columns(connection, target, lanes, rows, columns)
        updated += some
        grown_bytes += sum(ROW_BYTES + len(row[-1]) for row in some) - replaced_bytes
    ends = [int(rows.x.min()), int(rows.x.max()), *(target.folded_extent or ())]
    account = {"own_key": target.key, "first": min(ends), "last": max(ends), "grown": grown_bytes}
    return Folded(list(packed), (target.stored_bytes, target.finest_width), updated, account)


def _fold_columns(
    connection: sa.Connection, target: Series, lanes: int, rows: packing.Rows, columns: list[int]
) -> tuple[list[tuple[Any, ...]], int]:
    """The rows of the rollups, and the bytes of those that they replace."""
    unit = packing.unit_of(target.axis)
    numbers, index = np.unique(rows.x // (WIDTHS[0] * unit), return_inverse=True)
    # The columns lie side by side, as if they were more lanes, so that one operation serves all.
    first_lanes = {column: at * lanes for at, column in enumerate(columns)}
    added = Buckets.empty(len(numbers), len(columns) * lanes)
    places = np.add.outer(list(first_lanes.values()), rows.lane).ravel()
    added.add_values(np.tile(index, len(columns)), places, rows.values[columns].ravel())
    layers = []
    row_of: dict[tuple[int, int], int] = {}  # by width and bucket
    for finer, width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        numbers = numbers // (width // finer)
        if len(numbers) > 1:
            numbers, starts = np.unique(numbers, return_index=True)
            added = added.joined(starts)
        if width >= target.finest_width:
            layers.append(added.cells)
            row_of |= {(width, n): row for row, n in enumerate(numbers.tolist(), len(row_of))}
    if not layers:
        return [], 0
    merged, replaced_bytes = Buckets.empty(len(row_of), len(columns) * lanes), 0
    last_x = target.folded_extent[1] if target.folded_extent else -1
    begun = [(width, number) for width, number in row_of if number * width * unit <= last_x]
    keys = [(target.key, width, column, number) for width, number in begun for column in columns]
    for width, column, number, data in _STORED.fetch(connection, keys):
        merged.set_packed(row_of[width, number], first_lanes[column], data, column in target.wide)
        replaced_bytes += ROW_BYTES + len(data)
    for cells, first in zip(layers, np.cumsum([0, *map(len, layers)]), strict=False):
        Buckets(merged.cells[first : first + len(cells)]).add(Buckets(cells))
    updated: list[tuple[Any, ...]] = []
    for column, first in first_lanes.items():
        own = Buckets(merged.cells[:, :, first : first + lanes])
        data = own.as_stored(column in target.wide).tobytes()
        size = len(data) // len(row_of)
        updated += [
            (target.key, width, column, number, data[row * size : (row + 1) * size])
            for (width, number), row in row_of.items()
        ]
    return updated, replaced_bytes


def read_buckets(
    connection: sa.Connection, source: Series, columns: list[str], start: int, size: int, count: int
) -> dict[str, Buckets]:
    """``count`` buckets of ``size`` in x, from ``start``, which is a multiple of ``size``."""
    unit, last = packing.unit_of(source.axis), start + size * count - 1
    width = max((w for w in widths_of(source) if size % (w * unit) == 0), default=None)
    known = [name for name in columns if name in source.columns]
    rows = read_rows(connection, source, known, start, last, only_unfolded=width is not None)
    if not (inside := (rows.x >= start) & (rows.x <= last)).all():
        rows = rows.where(inside)
    numbers = (rows.x - start) // size
    result = dict.fromkeys(columns, Buckets.always_empty(count, len(source.lanes)))
    for name, values in zip(known, rows.values, strict=True):
        result[name] = buckets = Buckets.empty(count, len(source.lanes))
        if len(values):
            buckets.add_values(numbers, rows.lane, values)
        if width is not None:
            span, wide = width * unit, packing.is_wide(source.kind, name)
            place = {"series_key": source.key, "width": width, "column": source.columns[name]}
            ends = {"first": start // span, "last": last // span}
            found = connection.execute(_BETWEEN, place | ends).all()
            buckets.add_packed([((n * span - start) // size, data) for n, data in found], wide)
    return result
