"""Removes the rows of deleted runs, in slices that leave the writer to ingest.

It follows the schema's foreign keys, so a new table that hangs from a run needs no code here.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from stallwatch_server.store.database import Database
from stallwatch_server.store.schema import metadata, runs
from stallwatch_server.store.writer import Writer

SLICE_S = 0.02  # rows differ in size by a factor of a million, so a slice is measured in time
ROWS_AT_ONCE = 50
ROWS_TO_LOOK_UP = 10_000

_Link = sa.Column[Any]
_Test = sa.ColumnElement[bool]


class Purge:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        salvage: Callable[[int], object] = lambda key: None,
    ) -> None:
        """``salvage`` gets each run's key while its rows are still there."""
        self._database, self._writer, self._salvage = database, writer, salvage
        self._slices: Iterator[bool] | None = None

    def remove_slice(self) -> bool:
        """Says whether to call again. After an error or a restart, it finds what is left."""
        self._slices = self._slices or self._remove_all()
        if not (removed := next(self._slices, False)):
            self._slices = None
        return removed

    def _remove_all(self) -> Iterator[bool]:
        with self._database.read() as connection:
            deleted = sa.select(runs.c.key).where(runs.c.deleted_at.is_not(None))
            run_keys = connection.scalars(deleted).all()
        for run_key in run_keys:
            self._salvage(run_key)
            # Children first, so that no removal cascades.
            for table, (link, is_own) in reversed(_rows_of(run_key).items()):
                while keys := self._look_up(table, link, is_own):
                    while keys:
                        work = functools.partial(_remove_some, table, keys)
                        keys = keys[self._writer.submit(work).result() :]
                        yield True

    def _look_up(self, table: sa.Table, link: _Link, is_own: _Test) -> list[dict[str, Any]]:
        """Not on the writer, which then waits for no search."""
        # With the link, since a key that retention frees meanwhile may pass to another run.
        columns = dict.fromkeys((*table.primary_key, link))
        with self._database.read() as connection:
            query = sa.select(*columns).where(is_own).limit(ROWS_TO_LOOK_UP)
            return [row._asdict() for row in connection.execute(query)]


def _rows_of(run_key: int) -> dict[sa.Table, tuple[_Link, _Test]]:
    """For each table that hangs from the runs, parents first: by which column, and which rows."""
    found: dict[sa.Table, tuple[_Link, _Test]] = {runs: (runs.c.key, runs.c.key == run_key)}
    for table in metadata.sorted_tables:
        links = [key for column in table.c for key in column.foreign_keys]
        links = [key for key in links if key.column.table in found and key.ondelete == "CASCADE"]
        if links and table.primary_key:
            link = min(links, key=lambda key: bool(key.parent.nullable))
            parents = sa.select(link.column).where(found[link.column.table][1])
            found[table] = link.parent, link.parent.in_(parents)
    return found


def _remove_some(table: sa.Table, keys: Sequence[dict[str, Any]], connection: sa.Connection) -> int:
    """Returns how many of the keys it has dealt with."""
    delete = table.delete().where(*(table.c[name] == sa.bindparam(name) for name in keys[0]))
    deadline, done = time.monotonic() + SLICE_S, 0
    while done < len(keys) and (not done or time.monotonic() < deadline):
        connection.execute(delete, keys[done : done + ROWS_AT_ONCE])
        done += ROWS_AT_ONCE
    return done
