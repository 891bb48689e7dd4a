"""What lets the servers on one PostgreSQL write the rows of the same run side by side.

Outside the exclusive lock, a transaction takes these in this order, and each sort by rising key:
its processes' rows, attempts' series, attempts' output, the attempts' rows, the runs' rows. That
rules out a deadlock. SQLite has one writer, and needs none of them.
"""

from __future__ import annotations

from collections.abc import Collection

import sqlalchemy as sa

SERIES, OUTPUT = (int.from_bytes(name, "big") for name in (b"swse", b"swou"))


def lock_part(connection: sa.Connection, part: int, attempt_key: int) -> None:
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({part}, {attempt_key % 2**31})")


def lock_rows(connection: sa.Connection, table: sa.Table, keys: Collection[int]) -> None:
    if connection.dialect.name != "sqlite":
        rows = f"SELECT FROM {table.name} WHERE key = ANY(%b) ORDER BY key FOR NO KEY UPDATE"
        connection.exec_driver_sql(f"SELECT count(*) FROM ({rows}) AS locked", (list(keys),))
