"""How SQLite's connections are set up, in every version that a supported system has."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

OLDEST = (3, 26)  # as in RHEL 8
_MANY_VARIABLES_SINCE = (3, 32)  # before, a statement may be limited to 999
_LOCK_WAIT_S = 30
_RETRY_S = 0.02
_PRAGMAS = (f"busy_timeout={_LOCK_WAIT_S * 1000}", "synchronous=FULL", "foreign_keys=ON")
_WRITER_CACHE_KIB = 32_768  # the rows that each commit updates, for some 16,000 ranks


def version_problem() -> str | None:
    if sqlite3.sqlite_version_info >= OLDEST:
        return None
    return (
        f"this Python has SQLite {sqlite3.sqlite_version}, and the server needs "
        f"{OLDEST[0]}.{OLDEST[1]}; use a Python from conda or uv, or PostgreSQL with --db"
    )


def configure(engine: sa.Engine) -> None:
    sa.event.listen(engine, "connect", _on_connect)
    sa.event.listen(engine, "begin", _on_begin)
    if sqlite3.sqlite_version_info < _MANY_VARIABLES_SINCE:
        engine.dialect.statement_compiler = _FewVariables


def prepare_for_writes(engine: sa.Engine) -> None:
    pragma = f"PRAGMA cache_size=-{_WRITER_CACHE_KIB}"
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute(pragma))


def forbid_writes(engine: sa.Engine) -> None:
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA query_only=ON"))


def switch_to_wal(engine: sa.Engine) -> None:
    """SQLite does not wait here for another writer, such as a server that starts with this one."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    with contextlib.closing(engine.raw_connection()) as outside_transactions:
        while True:
            try:
                outside_transactions.cursor().execute("PRAGMA journal_mode=WAL")
                return
            except sqlite3.Error as error:
                # Errors have no code before Python 3.11.
                if "locked" not in str(error) or time.monotonic() >= deadline:
                    raise sa.exc.OperationalError(None, None, error) from error
            time.sleep(_RETRY_S)


def _on_connect(driver_connection: Any, record: object) -> None:
    # Left to itself, the driver opens no transaction for reads or schema changes.
    driver_connection.isolation_level = None
    for pragma in _PRAGMAS:
        driver_connection.execute(f"PRAGMA {pragma}")


def _on_begin(connection: sa.Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


class _FewVariables(SQLiteCompiler):
    """Writes lists of whole numbers, such as the keys of a run's ranks, into the statement."""

    def visit_bindparam(self, bindparam: Any, *args: Any, **options: Any) -> Any:
        if bindparam.expanding and isinstance(bindparam.type, sa.Integer):
            options["literal_execute"] = True
        return super().visit_bindparam(bindparam, *args, **options)  # type: ignore[no-untyped-call]
