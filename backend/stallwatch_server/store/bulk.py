"""Writes and reads thousands of rows in a few calls.

SQLite's driver gives up the GIL for each row, and has to wait for it again behind other threads.
PostgreSQL's sends each row of an ``executemany`` as a statement of its own.
"""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

Rows = Sequence[tuple[Any, ...]]

_RECENT_SQLITE = (3, 33)  # it has UPDATE FROM, and takes over 999 variables
_SQLITE_WITH_JSON = (3, 38)
_SQLITE_ROWS, _OLD_SQLITE_ROWS = 1024, 128
_POSTGRESQL = postgresql.dialect()  # type: ignore[no-untyped-call]


class Statement:
    """SQL that reads the rows from a table named ``incoming``, which has these columns."""

    def __init__(self, columns: Sequence[sa.Column[Any]], sql: str, old_sql: str = "") -> None:
        """``old_sql`` takes its place on an old SQLite."""
        names = ", ".join(f'"{column.name}"' for column in columns)
        arrays = ", ".join(f"%b::{_type_of(column)}[]" for column in columns)
        self._postgresql = f"WITH incoming({names}) AS (SELECT * FROM unnest({arrays})) {sql}"
        row = f"({','.join('?' * len(columns))})"

        @functools.cache
        def for_sqlite(count: int, is_old: bool) -> str:
            rest = (is_old and old_sql) or sql
            return f"WITH incoming({names}) AS (VALUES {','.join([row] * count)}) {rest}"

        self._for_sqlite = for_sqlite

    def run(self, connection: sa.Connection, rows: Rows) -> None:
        for sql, values in self._calls(connection, rows):
            connection.exec_driver_sql(sql, values)

    def fetch(self, connection: sa.Connection, rows: Rows) -> list[Any]:
        calls = self._calls(connection, rows)
        return [
            row for sql, values in calls for row in connection.exec_driver_sql(sql, values).all()
        ]

    def _calls(self, connection: sa.Connection, rows: Rows) -> Iterator[tuple[str, Any]]:
        if connection.dialect.name != "sqlite":
            if rows:
                yield self._postgresql, tuple(map(list, zip(*rows, strict=True)))
            return
        done, is_old = 0, sqlite3.sqlite_version_info < _RECENT_SQLITE
        while left := len(rows) - done:
            # Powers of two, so that few statements have to be compiled.
            count = min(1 << left.bit_length() - 1, _OLD_SQLITE_ROWS if is_old else _SQLITE_ROWS)
            values = tuple(chain.from_iterable(rows[done : done + count]))
            yield self._for_sqlite(count, is_old), values
            done += count


def fetch_all(
    connection: sa.Connection, query: sa.Select[Any], values: Mapping[str, object]
) -> Sequence[Sequence[Any]]:
    """In no order. For a query that is built once, and gives numbers, text and bytes."""
    if connection.dialect.name != "sqlite" or sqlite3.sqlite_version_info < _SQLITE_WITH_JSON:
        return connection.execute(query, values).all()
    as_json, binary = _as_one_value(query)
    rows: list[list[Any]] = msgspec.json.decode(connection.execute(as_json, values).scalar_one())
    for at in binary:
        for row in rows:
            row[at] = bytes.fromhex(row[at]) or None
    return rows


@functools.cache
def _as_one_value(query: sa.Select[Any]) -> tuple[sa.Select[Any], list[int]]:
    cells: list[Any] = list(query.selected_columns)
    binary = [at for at, cell in enumerate(cells) if isinstance(cell.type, sa.LargeBinary)]
    for at, cell in enumerate(cells):
        if at in binary:
            cells[at] = sa.func.hex(cell)
        elif isinstance(cell.type, sa.Double):  # JSON alone would keep only 15 digits
            cells[at] = sa.func.json(sa.func.lower(sa.func.quote(cell)))
    return query.with_only_columns(
        sa.func.json_group_array(sa.func.json_array(*cells)), maintain_column_froms=True
    ), binary


def _type_of(column: sa.Column[Any]) -> str:
    return str(column.type.compile(_POSTGRESQL))


def _insertion(table: sa.Table, names: Sequence[str]) -> str:
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"INSERT INTO {table.name} ({quoted}) SELECT * FROM incoming WHERE true"


def upsert(table: sa.Table, condition: str = "true") -> Statement:
    """Takes whole rows. Each replaces the one with its key, if that meets the condition."""
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    rest = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    on_conflict = f"ON CONFLICT ({key}) DO UPDATE SET {rest} WHERE {condition}"
    return Statement(list(table.c), f"{_insertion(table, table.c.keys())} {on_conflict}")


def update(table: sa.Table, columns: Sequence[str], values: Mapping[str, str]) -> Statement:
    """A row is a key and these columns. ``values`` has SQL for each column that changes."""
    names, sums = ", ".join(values), ", ".join(values.values())
    match = f"incoming.key = {table.name}.key"
    start = f"UPDATE {table.name} SET ({names}) ="
    old_way = (
        f"{start} (SELECT {sums} FROM incoming WHERE {match}) "
        "WHERE key IN (SELECT key FROM incoming)"
    )
    return Statement(
        [table.c[name] for name in ("key", *columns)],
        f"{start} ({sums}) FROM incoming WHERE {match}",
        old_way,
    )


@functools.cache
def _plain_insert(table: sa.Table, names: tuple[str, ...]) -> Statement:
    return Statement([table.c[name] for name in names], _insertion(table, names))


def append(connection: sa.Connection, table: sa.Table, rows: Rows) -> Sequence[int]:
    """Takes rows without their ``key``, and returns the keys that they got."""
    names = tuple(table.c.keys())
    if not rows:
        return ()
    if connection.dialect.name == "sqlite":  # the only writer, so the highest keys are theirs
        _plain_insert(table, names[1:]).run(connection, rows)
        last = connection.exec_driver_sql("SELECT last_insert_rowid()").scalar_one()
        return range(last - len(rows) + 1, last + 1)
    numbering = f"SELECT nextval('{table.name}_key_seq') FROM generate_series(1, {len(rows)})"
    keys = connection.exec_driver_sql(numbering).scalars().all()
    _copy(connection, table, [(key, *row) for key, row in zip(keys, rows, strict=True)])
    return keys


def insert(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    """Takes whole rows."""
    _plain_insert(table, tuple(table.c.keys())).run(connection, rows)


def _copy(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    import psycopg

    sql = f"COPY {table.name} ({', '.join(table.c.keys())}) FROM STDIN (FORMAT BINARY)"
    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(sql) as copy:
            copy.set_types([_type_of(column).lower() for column in table.c])
            for row in rows:
                copy.write_row(row)
    except psycopg.Error as error:  # as SQLAlchemy would, which knows nothing of COPY
        raise sa.exc.DBAPIError.instance(sql, None, error, psycopg.Error) from error
