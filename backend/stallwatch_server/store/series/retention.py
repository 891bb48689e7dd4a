"""Removing data: what is too old or too much.

Each call removes one slice and says whether to call again, so that ingest goes on in between.
Sizes are counted as rows are written and removed, since PostgreSQL's files never shrink to show it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch_server.store.output import removal as output
from stallwatch_server.store.schema import (
    DELETED_ATTEMPTS,
    attempts,
    chunks,
    rollups,
    runs,
    series,
    unfolded_chunks,
)
from stallwatch_server.store.series.rollups import ROW_BYTES, WIDTHS

SLICE_ROWS = 500
SLICE_BYTES, SMALL_ROWS = 2**20, 4000  # a slice takes more rows where they are small
OUTPUT_SHARE = 0.2  # of the size limit, so that talkative jobs cannot push out the measurements
RULES_NEED_S = 900.0  # rules read raw rows, so the size limit spares the newest
_GONE = WIDTHS[-1] + 1  # as the finest width
_FREE = (
    series.update()
    .where(series.c.key == sa.bindparam("own_key"))
    .values(stored_bytes=series.c.stored_bytes - sa.bindparam("freed"))
)
_END = sa.bindparam("end", type_=sa.BigInteger)
_FREE_RAW = _FREE.values(
    raw_from=sa.case((series.c.raw_from < _END, _END), else_=series.c.raw_from)
)


@dataclass(frozen=True)
class Limits:
    raw_s: float
    rollups_s: float  # since the run was last heard from
    size_bytes: float


def stored_bytes(connection: sa.Connection) -> int:
    """Without deleted runs, or others would lose data to make room that is about to be free."""
    total = sa.select(sa.func.sum(series.c.stored_bytes))
    numbers = connection.scalar(total.where(series.c.attempt_key.not_in(DELETED_ATTEMPTS)))
    return int(numbers or 0) + output.stored_bytes(connection)


def trim(connection: sa.Connection, limits: Limits, now: float) -> bool:
    if output.trim(connection, now - limits.raw_s, OUTPUT_SHARE * limits.size_bytes):
        return True
    excess_bytes = stored_bytes(connection) - limits.size_bytes
    return _trim_raw(connection, limits, excess_bytes, now) or _trim_rollups(
        connection, limits, excess_bytes, now
    )


def _trim_raw(connection: sa.Connection, limits: Limits, excess_bytes: float, now: float) -> bool:
    size = (sa.func.length(chunks.c.data) + ROW_BYTES).label("size")
    oldest = sa.select(chunks.c.key, chunks.c.series_key, chunks.c.x_last, chunks.c.stored_at, size)
    folded = ~sa.exists().where(unfolded_chunks.c.chunk_key == chunks.c.key)
    oldest = oldest.where(folded).order_by(chunks.c.key).limit(SMALL_ROWS)
    expired, keys, freed_bytes = defaultdict(list), [], 0
    for chunk in connection.execute(oldest).all():
        age_s = now - chunk.stored_at
        if age_s <= limits.raw_s and (excess_bytes <= freed_bytes or age_s <= RULES_NEED_S):
            break
        expired[chunk.series_key].append(chunk)
        keys.append(chunk.key)
        freed_bytes += chunk.size
        if len(keys) >= SLICE_ROWS and freed_bytes >= SLICE_BYTES:
            break
    if keys:
        connection.execute(chunks.delete().where(chunks.c.key.in_(keys)))
        removals = [
            {
                "own_key": key,
                "freed": sum(c.size for c in own),
                "end": max(c.x_last for c in own) + 1,
            }
            for key, own in sorted(expired.items())
        ]
        connection.execute(_FREE_RAW, removals)
    return bool(keys)


def _trim_rollups(
    connection: sa.Connection, limits: Limits, excess_bytes: float, now: float
) -> bool:
    """The runs that ended first go first. Live ones lose detail in turn, and keep the coarsest."""
    rolled_up = sa.exists().where(rollups.c.series_key == series.c.key)
    due = runs.c.heard_at < now - limits.rollups_s
    if excess_bytes > 0:
        due = ~runs.c.watched | (series.c.finest_width < WIDTHS[-1])
    too_fine = rolled_up.where(rollups.c.width < series.c.finest_width)
    detail = sa.case((runs.c.watched, series.c.finest_width), else_=0)
    candidates = sa.select(
        series.c.key, series.c.finest_width, series.c.stored_bytes, runs.c.watched
    )
    candidates = candidates.select_from(series.join(attempts).join(runs))
    candidates = candidates.where(series.c.stored_bytes > 0)
    # A width is first put out of use and then removed, so no chart is drawn from half of it.
    if begun := connection.execute(candidates.where(too_fine).limit(1)).first():
        freed = _delete_rollups(connection, begun.key, rollups.c.width < begun.finest_width)
        connection.execute(_FREE, {"own_key": begun.key, "freed": freed})
        return True
    in_turn = candidates.where(due, rolled_up).order_by(runs.c.watched, detail, runs.c.heard_at)
    next_up = connection.execute(in_turn.limit(SLICE_ROWS)).all()
    if whole := _small_and_done(next_up, excess_bytes):
        _delete_all_rollups(connection, whole)
    elif next_up:
        coarser = [width for width in WIDTHS[1:] if width > next_up[0].finest_width]
        own = series.update().where(series.c.key == next_up[0].key)
        connection.execute(own.values(finest_width=min(coarser, default=_GONE)))
    return bool(next_up)


def _small_and_done(next_up: Sequence[Any], excess_bytes: float) -> list[int]:
    """The first series that are to lose every width anyway, as many as fit one slice."""
    keys = []
    room_bytes = min(excess_bytes, SLICE_BYTES) if excess_bytes > 0 else SLICE_BYTES
    for one in next_up:
        room_bytes -= one.stored_bytes
        if one.watched or room_bytes < 0:
            break
        keys.append(one.key)
    return keys


def _delete_all_rollups(connection: sa.Connection, series_keys: list[int]) -> None:
    own = rollups.c.series_key.in_(series_keys)
    size = sa.func.sum(sa.func.length(rollups.c.data) + ROW_BYTES)
    sizes = sa.select(rollups.c.series_key, size).where(own).group_by(rollups.c.series_key)
    removals = [{"own_key": key, "freed": int(freed)} for key, freed in connection.execute(sizes)]
    connection.execute(rollups.delete().where(own))
    connection.execute(_FREE.values(finest_width=_GONE), removals)


def _delete_rollups(
    connection: sa.Connection, series_key: int, *where: sa.ColumnElement[bool]
) -> int:
    """Returns the bytes freed."""
    some = sa.select(*rollups.primary_key).where(rollups.c.series_key == series_key, *where)
    some = some.order_by(*rollups.primary_key).limit(SLICE_ROWS).correlate(None)
    sizes = connection.scalars(some.with_only_columns(sa.func.length(rollups.c.data))).all()
    connection.execute(rollups.delete().where(sa.tuple_(*rollups.primary_key).in_(some)))
    return sum(int(size) + ROW_BYTES for size in sizes)
