"""Removes output that is too much or too old, the oldest lines first and a slice at a time."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from stallwatch_server.store.output.lines import size_of
from stallwatch_server.store.schema import DELETED_ATTEMPTS, output_lines, output_totals

MAX_ATTEMPT_BYTES = 32 * 2**20
SLICE_LINES = 1000

_HAS_LINES = output_totals.c.stored_bytes > 0


def stored_bytes(connection: sa.Connection) -> int:
    total = sa.select(sa.func.sum(output_totals.c.stored_bytes))
    kept = output_totals.c.attempt_key.not_in(DELETED_ATTEMPTS)
    return int(connection.scalar(total.where(kept)) or 0)


def keep_within_limit(connection: sa.Connection, attempt_key: int, size_bytes: int) -> None:
    while size_bytes > MAX_ATTEMPT_BYTES:
        size_bytes = _remove_oldest(connection, attempt_key)


def trim(connection: sa.Connection, stored_before: float, max_bytes: float) -> bool:
    """The attempt that printed last keeps its output longest. Says whether to call again."""
    oldest = sa.select(output_totals).where(_HAS_LINES).order_by(output_totals.c.stored_at)
    total = connection.execute(oldest.limit(1)).first()
    if total is None or (
        total.stored_at >= stored_before and stored_bytes(connection) <= max_bytes
    ):
        return False
    _remove_oldest(connection, total.attempt_key)
    return True


def _remove_oldest(connection: sa.Connection, attempt_key: int) -> int:
    """Returns the bytes that are left."""
    own = output_lines.select().where(output_lines.c.attempt_key == attempt_key)
    removed = connection.execute(own.order_by(output_lines.c.at_us).limit(SLICE_LINES)).all()
    keys = [row.key for row in removed]
    connection.execute(output_lines.delete().where(output_lines.c.key.in_(keys)))
    freed_bytes = sum(size_of(row.text, row.printers) for row in removed)
    total = output_totals.update().where(output_totals.c.attempt_key == attempt_key)
    total = total.values(
        stored_bytes=output_totals.c.stored_bytes - freed_bytes if removed else 0,
        removed_to_us=max((row.at_us for row in removed), default=output_totals.c.removed_to_us),
    )
    connection.execute(total)
    return int(total_of(connection, attempt_key).stored_bytes)


def total_of(connection: sa.Connection, attempt_key: int) -> sa.Row[Any]:
    return connection.execute(output_totals.select().filter_by(attempt_key=attempt_key)).one()
