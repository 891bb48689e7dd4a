"""Opening the database, and bringing it to the current schema."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from stallwatch_server.store import damage, sqlite_setup

READ_LIMIT_S = 20.0

_CHECK_EVERY_OPERATIONS = 100_000  # of SQLite's own: about a millisecond
_MIGRATIONS = Path(__file__).parent / "migrations"
_WRITE_LOCK = int.from_bytes(b"stallwat", "big")  # any number that no other program uses
# PostgreSQL ends the session of a server that froze or was cut off while it held the lock.
_LOCK = (
    "SELECT set_config('idle_in_transaction_session_timeout', '20s', true), "
    f"pg_advisory_xact_lock{{}}({_WRITE_LOCK})"
)
_URL_FORMS = "sqlite:////path/to/file.db or postgresql://user:password@host/name"


class DatabaseError(Exception):
    pass


class RefusedError(Exception):
    """What an agent sent is not stored; the message says why."""

    def __init__(self, reason: str, retry: bool = False) -> None:
        super().__init__(reason)
        self.retry = retry


class SlowReadError(sa.exc.SQLAlchemyError):
    pass


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url, kept=8, at_most=22)
        # A pool of its own, so that many slow charts cannot hold up ingest.
        self._write_engine = _create_engine(url, kept=1, at_most=2)
        self.has_parallel_writers = self.engine.dialect.name == "postgresql"
        self._file: damage.FileWatch | None = None
        if not self.has_parallel_writers:
            sqlite_setup.forbid_writes(self.engine)
            sqlite_setup.prepare_for_writes(self._write_engine)
        try:
            self._migrate()
        except CommandError:
            self.close()
            raise DatabaseError(
                f"the database {self} was written by a newer Stallwatch; upgrade this one"
            ) from None
        except sa.exc.SQLAlchemyError as error:
            self.close()
            raise DatabaseError(f"cannot open the database {self}: {reason_of(error)}") from None
        # Not for reads: damage to one run's rows must not keep the others from being judged.
        damage.report_as_outage(self._write_engine)
        if not self.has_parallel_writers:
            self._file = damage.FileWatch(str(self), (self.engine, self._write_engine))

    def __str__(self) -> str:
        """Without the password, which may also be in the query."""
        url = self.engine.url
        if self.has_parallel_writers:
            return url.set(drivername="postgresql", query={}).render_as_string()
        return str(url.database)

    def _migrate(self) -> None:
        with self.write() as connection:
            # An older SQLite would not otherwise notice the tables that another process just made.
            sa.inspect(connection).get_table_names()
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
        if not self.has_parallel_writers:
            # This changes the file, so it waits until the file is known to be ours.
            sqlite_setup.switch_to_wal(self._write_engine)

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """One consistent view, which cannot write and has a time limit."""
        with self.engine.connect() as connection:
            deadline = time.monotonic() + READ_LIMIT_S
            if self.has_parallel_writers:
                connection.execution_options(
                    isolation_level="REPEATABLE READ", postgresql_readonly=True
                )
                connection.exec_driver_sql(
                    f"SET LOCAL statement_timeout = {READ_LIMIT_S * 1000:.0f}"
                )
            else:
                driver: Any = connection.connection.driver_connection
                driver.set_progress_handler(
                    lambda: time.monotonic() > deadline, _CHECK_EVERY_OPERATIONS
                )
            try:
                yield connection
            except sa.exc.OperationalError as error:
                if time.monotonic() < deadline:
                    raise
                raise SlowReadError(f"reading took more than {READ_LIMIT_S:.0f} s") from error

    @contextlib.contextmanager
    def write(self, exclusive: bool = True) -> Iterator[sa.Connection]:
        """One transaction. In a running server, only the ``Writer`` calls this.

        An exclusive one is alone among all servers, as every one is on SQLite. The others may
        overlap each other, and must lock the rows that they depend on.
        """
        watching = self._file.around_write if self._file else contextlib.nullcontext
        with self._write_engine.connect() as connection:
            connection.execution_options(writes=True)
            with watching(connection), connection.begin():
                if self.has_parallel_writers:
                    connection.exec_driver_sql(_LOCK.format("" if exclusive else "_shared"))
                yield connection

    def close(self) -> None:
        self.engine.dispose()
        self._write_engine.dispose()


def is_writing(connection: sa.Connection) -> bool:
    return bool(connection.get_execution_options().get("writes"))


def reason_of(error: sa.exc.SQLAlchemyError) -> str:
    """One line, without the statement and its values."""
    return " ".join(str(getattr(error, "orig", error)).partition("\n")[0].split())


def insert_one(
    connection: sa.Connection, insert: sa.Insert, row: dict[str, Any] | None = None
) -> int:
    """The new row's key. Nothing here may use RETURNING on SQLite, which has it only from 3.35."""
    keys: Any = connection.execute(insert, row).inserted_primary_key
    return int(keys[0])


def upsert(connection: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that offers ``on_conflict_do_update``."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]


@functools.cache
def overwriting(dialect: str, table: sa.Table, *columns: str) -> sa.Insert:
    """An INSERT that sets these columns of a row that exists already."""
    insert = (sqlite if dialect == "sqlite" else postgresql).insert(table)
    statement: sa.Insert = insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={name: insert.excluded[name] for name in columns},
    )
    return statement


def _create_engine(text: str, kept: int, at_most: int) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise DatabaseError(f"the database's URL must look like {_URL_FORMS}") from None
    options: dict[str, Any] = {
        "pool_size": kept,
        "max_overflow": at_most - kept,
        "json_serializer": _to_json,
        "hide_parameters": True,
    }
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
        # Behind PgBouncer, the next transaction may get a session that never saw the statement.
        options["connect_args"] = {"prepare_threshold": None}
        try:
            return sa.create_engine(url, pool_pre_ping=True, **options)
        except ImportError:
            raise DatabaseError(
                "PostgreSQL needs its driver: pip install '.[postgres]' in a Stallwatch checkout"
            ) from None
    if url.drivername != "sqlite" or url.host or url.database in (None, "", ":memory:"):
        raise DatabaseError(f"the database's URL must look like {_URL_FORMS}")
    if problem := sqlite_setup.version_problem():
        raise DatabaseError(problem)
    engine = sa.create_engine(url, connect_args={"cached_statements": 512}, **options)
    sqlite_setup.configure(engine)
    return engine


def _to_json(value: object) -> str:
    """NaN, which is no JSON, becomes null, and NumPy's numbers become Python's."""
    return msgspec.json.encode(value, enc_hook=lambda number: number.tolist()).decode()
