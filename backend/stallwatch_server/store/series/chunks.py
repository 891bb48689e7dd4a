"""Reading raw rows."""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch_server.store.schema import chunks, unfolded_chunks
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.catalog import Series
from stallwatch_server.store.series.parcels import waiting_rows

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


def read_rows(
    connection: sa.Connection,
    source: Series,
    columns: list[str],
    first: int = 0,
    last: int = 2**62,
    *,
    only_unfolded: bool = False,
) -> packing.Rows:
    """The rows in this range of x, and others from their chunks. An unknown column is all NaN."""
    block = packing.block_of(source.axis)
    span = {"key": source.key, "block": first // block * block, "first": first, "last": last}
    found = connection.execute(_UNFOLDED if only_unfolded else _OVERLAPPING, span).all()
    positions = [source.columns.get(name, -1) for name in columns]
    waiting = waiting_rows(connection, source, positions)
    return packing.unpack(found, positions).plus(
        [rows.where((rows.x >= first) & (rows.x <= last)) for rows in waiting]
    )


def raw_extent(connection: sa.Connection, source: Series) -> tuple[int, int] | None:
    """The first and last x that have raw rows."""
    place = {"key": source.key, "block": packing.block_of(source.axis)}
    ends = [end for end in connection.execute(_EXTENT, place).one() if end is not None]
    for rows in waiting_rows(connection, source, []):
        ends += int(rows.x.min()), int(rows.x.max())
    return (min(ends), max(ends)) if ends else None


def first_x_from(connection: sa.Connection, source: Series, x: int) -> int | None:
    """Of a raw row. ``x`` is the start of a block."""
    own = (chunks.c.series_key == source.key, chunks.c.x_first >= x)
    found = [connection.scalar(sa.select(sa.func.min(chunks.c.x_first)).where(*own))]
    for rows in waiting_rows(connection, source, []):
        found += rows.x[rows.x >= x].tolist()
    return min((first for first in found if first is not None), default=None)
