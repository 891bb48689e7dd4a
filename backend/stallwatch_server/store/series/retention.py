"""Removing data: what is too old or too much.

Each call removes one slice and says whether to call again, so that ingest goes on in between.
Sizes are counted as rows are written and removed, since PostgreSQL's files never shrink to show it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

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
OUTPUT_SHARE = 0.2  # of the size limit, so that talkative jobs cannot push out the measurements
RULES_NEED_S = 900.0  # rules read raw rows, so the size limit spares the newest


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
    expired = defaultdict(list)
    for chunk in connection.execute(
        oldest.where(folded).order_by(chunks.c.key).limit(SLICE_ROWS)
    ).all():
        age_s = now - chunk.stored_at
        if age_s <= limits.raw_s and (excess_bytes <= 0 or age_s <= RULES_NEED_S):
            break
        expired[chunk.series_key].append(chunk)
        excess_bytes -= chunk.size
    for series_key, own in expired.items():
        connection.execute(chunks.delete().where(chunks.c.key.in_([chunk.key for chunk in own])))
        end = max(chunk.x_last for chunk in own) + 1
        raw_from = sa.case((series.c.raw_from < end, end), else_=series.c.raw_from)
        _note_removal(connection, series_key, sum(chunk.size for chunk in own), raw_from=raw_from)
    return bool(expired)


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
    candidates = sa.select(series.c.key, series.c.finest_width).select_from(
        series.join(attempts).join(runs)
    )
    candidates = candidates.where(series.c.stored_bytes > 0)
    # A width is first put out of use and then removed, so no chart is drawn from half of it.
    if begun := connection.execute(candidates.where(too_fine).limit(1)).first():
        freed = _delete_rollups(connection, begun.key, rollups.c.width < begun.finest_width)
        _note_removal(connection, begun.key, freed)
        return True
    in_turn = candidates.where(due, rolled_up).order_by(runs.c.watched, detail, runs.c.heard_at)
    if chosen := connection.execute(in_turn.limit(1)).first():
        coarser = [width for width in WIDTHS[1:] if width > chosen.finest_width]
        _note_removal(connection, chosen.key, 0, finest_width=min(coarser, default=WIDTHS[-1] + 1))
    return chosen is not None


def _delete_rollups(
    connection: sa.Connection, series_key: int, *where: sa.ColumnElement[bool]
) -> int:
    """Returns the bytes freed."""
    some = sa.select(*rollups.primary_key).where(rollups.c.series_key == series_key, *where)
    some = some.order_by(*rollups.primary_key).limit(SLICE_ROWS).correlate(None)
    sizes = connection.scalars(some.with_only_columns(sa.func.length(rollups.c.data))).all()
    connection.execute(rollups.delete().where(sa.tuple_(*rollups.primary_key).in_(some)))
    return sum(int(size) + ROW_BYTES for size in sizes)


def _note_removal(
    connection: sa.Connection, series_key: int, freed_bytes: int, **marks: object
) -> None:
    own = series.update().where(series.c.key == series_key)
    connection.execute(own.values(stored_bytes=series.c.stored_bytes - freed_bytes, **marks))
