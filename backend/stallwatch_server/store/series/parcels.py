"""Where the rows of many small runs wait until there are enough of them for a chunk.

A chunk for each series and second would cost far more than the few numbers in it. A parcel holds
all that an attempt sent for one commit, as MessagePack: a list of ``Piece``. It is as durable as a
chunk, and readers see its rows.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import msgspec
import numpy as np
import sqlalchemy as sa

from stallwatch_server.store.database import is_writing
from stallwatch_server.store.schema import parcels
from stallwatch_server.store.series import packing
from stallwatch_server.store.series.catalog import Series

# The key of a series, the positions of its columns (uint16), and tables that have those: each as
# its sender's key, when its ``at_s`` was zero, its lane's number, and the rows of a PackedTable.
Piece = tuple[int, bytes, list[tuple[int, float, int, bytes]]]
BySeries = dict[int, dict[bytes, list[tuple[int, float, int, bytes]]]]

encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(list[Piece]).decode
_OWN = parcels.c.attempt_key == sa.bindparam("key")
_DATA = sa.select(parcels.c.data).where(_OWN).order_by(parcels.c.key)
_ALL = _DATA.add_columns(parcels.c.key, parcels.c.stored_at)
_TAKEN = parcels.delete().where(parcels.c.key.in_(sa.bindparam("keys", expanding=True)))
_MAX_TAKEN = 4096
# A reader has one view for as long as it lives, and asks for an attempt's series one by one.
_seen: weakref.WeakKeyDictionary[sa.Connection, tuple[int, BySeries]] = weakref.WeakKeyDictionary()


def _by_series(bodies: Sequence[bytes]) -> BySeries:
    found: BySeries = {}
    for body in bodies:
        for series_key, positions, tables in _decode(body):
            found.setdefault(series_key, {}).setdefault(positions, []).extend(tables)
    return found


def waiting_rows(
    connection: sa.Connection, source: Series, positions: Sequence[int]
) -> list[packing.Rows]:
    """As ``packing.unpack`` will give them once they are in a chunk."""
    attempt_key, by_series = _seen.get(connection, (0, {}))
    if attempt_key != source.attempt_key:
        by_series = _by_series(
            connection.execute(_DATA, {"key": source.attempt_key}).scalars().all()
        )
        if not is_writing(connection):
            _seen[connection] = source.attempt_key, by_series
    found = []
    for packed, tables in by_series.get(source.key, {}).items():
        own = packing.positions_in(packed)
        rows, _ = packing.rows_of(tables, source.axis, len(own))
        values, row_of = (
            np.full((len(positions), len(rows.x)), np.nan),
            dict(zip(own, rows.values, strict=True)),
        )
        for at, position in enumerate(positions):
            if (column := row_of.get(position)) is not None:
                values[at] = column if position in source.wide else packing.narrowed(column)
        found.append(packing.Rows(rows.lane, rows.x, values))
    return found


def take(connection: sa.Connection, attempt_key: int) -> tuple[BySeries, float]:
    """Removes the attempt's oldest parcels. Returns their tables, and when the last was stored."""
    found = connection.execute(_ALL.limit(_MAX_TAKEN), {"key": attempt_key}).all()
    if not found:
        return {}, 0.0
    bodies, keys, stored_at = zip(*found, strict=True)
    connection.execute(_TAKEN, {"keys": keys})  # another server may have added one since
    return _by_series(bodies), stored_at[-1]


def attempts_waiting_since(connection: sa.Connection, moment: float, limit: int) -> list[int]:
    """Among those of the oldest ``limit`` parcels."""
    oldest = sa.select(parcels.c.attempt_key, parcels.c.stored_at).order_by(parcels.c.key)
    found = connection.execute(oldest.limit(limit))
    return sorted({key for key, stored_at in found if stored_at <= moment})
