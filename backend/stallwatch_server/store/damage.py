"""A database that answers, and yet cannot keep what it is given."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

DAMAGED = "the database is damaged"
DELETED = "the database's file was deleted or replaced"
REMEDY = (
    "Jobs keep their data until this is mended. Restore the database as in "
    "docs/how-to/back-up-and-upgrade.md, which also says how to save one that has no backup."
)
_BY_SQLSTATE = {
    "XX001": DAMAGED,
    "XX002": DAMAGED,
    "42P01": "the database has lost a table",
}
_READ_ONLY = "25006"  # as after a failover to a replica


class DamageError(sa.exc.OperationalError):
    """To all that uses the database, this is an outage like any other."""

    def __init__(self, reason: str) -> None:
        super().__init__(None, None, Exception(reason))
        self.reason = reason


def report_as_outage(engine: sa.Engine) -> None:
    def translate(context: sa.engine.ExceptionContext) -> Exception | None:
        error = context.original_exception
        state = getattr(error, "sqlstate", "")
        if type(error) is sqlite3.DatabaseError:  # no subclass: malformed, or not a database
            return DamageError(DAMAGED)
        if state == _READ_ONLY:
            return sa.exc.OperationalError(None, None, error)
        return DamageError(_BY_SQLSTATE[state]) if state in _BY_SQLSTATE else None

    sa.event.listen(engine, "handle_error", translate)


class FileWatch:
    """SQLite goes on committing to a deleted file. After any harm, nothing more is written."""

    def __init__(self, path: str, engines: Iterable[sa.Engine]) -> None:
        self._path = os.path.realpath(path)
        self._inode = _inode(self._path)
        self._harm: str | None = None
        for engine in engines:  # a new connection would put an empty file in its place
            sa.event.listen(engine, "do_connect", self._check_file)

    @contextlib.contextmanager
    def around_write(self, connection: sa.Connection) -> Iterator[None]:
        if self._harm is not None:
            raise DamageError(self._harm)
        try:
            self._check_file()
            yield
            self._check_file()
            # The log is there after a commit, and stays for as long as that connection does.
            log = _inode(f"{self._path}-wal")
            if connection.info.setdefault("log", log) != log:
                raise DamageError(DELETED)
        except DamageError as error:
            self._harm = error.reason
            raise

    def _check_file(self, *_: Any) -> None:
        if _inode(self._path) != self._inode:
            raise DamageError(DELETED)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
