"""Minimum, maximum, sum and count of each column over buckets of x, packed across lanes.

Ingest only queues chunks. They are folded in a few seconds later, many at a time, so that a
bucket is rewritten once for all ranks. Readers add the chunks that are still queued.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from stallwatch_server.store.database import overwriting
from stallwatch_server.store.schema import chunks, processes, rollups, series, unfolded_chunks
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import Series, series_by_key
from stallwatch_server.store.series.chunks import PACKED, read_rows

WIDTHS = (16, 64, 256, 1024, 4096, 16384, 65536)  # in units of the series' axis
FOLD_LIMIT_CHUNKS, FOLD_LIMIT_BYTES = 4096, 4 * 2**20
ROW_BYTES = 80  # about what a row takes beside its data: its other columns and its index entry
_MAX_PARAMETERS = 10_000  # databases limit those of one statement
_STORED = sa.select(rollups.c.column, rollups.c.bucket, rollups.c.data).where(
    rollups.c.series_key == sa.bindparam("series_key"),
    rollups.c.width == sa.bindparam("width"),
    rollups.c.column.in_(sa.bindparam("columns", expanding=True)),
    rollups.c.bucket.in_(sa.bindparam("buckets", expanding=True)),
)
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
_STILL_QUEUED = sa.select(chunks.c.series_key, *PACKED).join(unfolded_chunks).where(_CHOSEN)
_DEQUEUE = unfolded_chunks.delete().where(_CHOSEN)


class Queued(NamedTuple):
    key: int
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
    found = sa.select(chunks.c.key, chunks.c.series_key, sa.func.length(chunks.c.data))
    return sorted(Queued(*row) for row in connection.execute(found.where(chunks.c.key.in_(oldest))))


def fitting(queued: Sequence[Queued]) -> list[int]:
    """The keys of as many of the first as one write should take."""
    bytes_before = np.cumsum([0, *(chunk.size_bytes for chunk in queued[:FOLD_LIMIT_CHUNKS])])
    count = min(int(np.searchsorted(bytes_before, FOLD_LIMIT_BYTES)), FOLD_LIMIT_CHUNKS)
    return [chunk.key for chunk in queued[:count]]


def fold(connection: sa.Connection, process_keys: Collection[int] | None = None) -> bool:
    """Count the oldest queued chunks into the rollups, and say whether to call again."""
    queued = queued_chunks(connection, FOLD_LIMIT_CHUNKS + 1, process_keys)
    fold_chunks(connection, keys := fitting(queued))
    return len(keys) < len(queued)


def fold_chunks(connection: sa.Connection, keys: list[int]) -> None:
    """Those of them that are still queued."""
    by_series: dict[int, list[packing.Chunk]] = {}
    for series_key, first, data in connection.execute(_STILL_QUEUED, {"keys": keys}).all():
        by_series.setdefault(series_key, []).append((first, data))
    connection.execute(_DEQUEUE, {"keys": keys})
    for series_key, packed in sorted(by_series.items()):
        _fold_series(connection, series_by_key(connection, series_key), packed)


def _fold_series(connection: sa.Connection, target: Series, packed: list[packing.Chunk]) -> None:
    rows, lanes = packing.unpack(packed, list(target.columns.values())), len(target.lanes)
    columns = np.flatnonzero(np.isfinite(rows.values).any(axis=1)).tolist()
    unit = packing.unit_of(target.axis)
    numbers, index = np.unique(rows.x // (WIDTHS[0] * unit), return_inverse=True)
    # The columns lie side by side, as if they were more lanes, so that one operation serves all.
    parts = {column: slice(at * lanes, (at + 1) * lanes) for at, column in enumerate(columns)}
    added = Buckets.empty(len(numbers), len(columns) * lanes)
    for column, part in parts.items():
        added.add_values(index, part.start + rows.lane, rows.values[column])
    updated: list[dict[str, Any]] = []
    grown_bytes = sum(ROW_BYTES + len(data) for _, data in packed)
    for finer, width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        numbers, starts = np.unique(numbers // (width // finer), return_index=True)
        added = added.joined(starts)
        if parts and width >= target.finest_width:
            merged, old_bytes = _stored(connection, target, width, numbers.tolist(), parts)
            merged.add(added)
            updated += _as_rows(merged, target, width, numbers.tolist(), parts)
            grown_bytes -= old_bytes
    if updated:
        connection.execute(overwriting(connection.dialect.name, rollups, "data"), updated)
    grown_bytes += sum(ROW_BYTES + len(row["data"]) for row in updated)
    ends = [int(rows.x.min()), int(rows.x.max()), *(target.folded_extent or ())]
    account = {"own_key": target.key, "first": min(ends), "last": max(ends), "grown": grown_bytes}
    connection.execute(_ACCOUNT, account)


def _stored(
    connection: sa.Connection,
    target: Series,
    width: int,
    numbers: list[int],
    parts: dict[int, slice],
) -> tuple[Buckets, int]:
    """These buckets as they are so far, and the bytes that they take."""
    found, size = Buckets.empty(len(numbers), len(parts) * len(target.lanes)), 0
    row_of, wide = {number: row for row, number in enumerate(numbers)}, target.wide
    place = {"series_key": target.key, "width": width, "columns": list(parts)}
    for start in range(0, len(numbers), _MAX_PARAMETERS):
        wanted = {**place, "buckets": numbers[start : start + _MAX_PARAMETERS]}
        for column, bucket, data in connection.execute(_STORED, wanted).all():
            found.set_packed(row_of[bucket], parts[column].start, data, column in wide)
            size += ROW_BYTES + len(data)
    return found, size


def _as_rows(
    buckets: Buckets, target: Series, width: int, numbers: list[int], parts: dict[int, slice]
) -> list[dict[str, Any]]:
    wide, cells = target.wide, {is_wide: buckets.as_stored(is_wide) for is_wide in (False, True)}
    place = {"series_key": target.key, "width": width}
    return [
        {**place, "column": column, "bucket": number, "data": bucket.tobytes()}
        for column, part in parts.items()
        for number, bucket in zip(numbers, cells[column in wide][:, :, part], strict=True)
    ]


def read_buckets(
    connection: sa.Connection, source: Series, columns: list[str], start: int, size: int, count: int
) -> dict[str, Buckets]:
    """``count`` buckets of ``size`` in x, from ``start``, which is a multiple of ``size``."""
    unit, last = packing.unit_of(source.axis), start + size * count - 1
    width = max((w for w in widths_of(source) if size % (w * unit) == 0), default=None)
    known = [name for name in columns if name in source.columns]
    rows = read_rows(connection, source, known, start, last, only_unfolded=width is not None)
    rows = rows.where((rows.x >= start) & (rows.x <= last))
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
