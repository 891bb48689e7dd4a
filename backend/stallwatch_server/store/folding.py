"""Folds the queued chunks into the rollups in short slices, so that no other write waits long.

Most of the cost is per series, and not per chunk. A server with many series therefore takes longer
over a pass, finds more chunks of each in the next, and so keeps up.
"""

from __future__ import annotations

import time
from collections import deque

import sqlalchemy as sa

from stallwatch_server.store.database import Database
from stallwatch_server.store.series import rollups
from stallwatch_server.store.writer import Writer

INTERVAL_S = 5.0
SLICE_S, REST_S = 0.1, 0.4
MAX_PASS_CHUNKS = 200_000


class Folder:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database, self._writer = database, writer
        self._pass: deque[list[int]] = deque()  # the keys of chunks, each list from one series

    def fold_slice(self) -> bool:
        """Says whether to call again."""
        if self._pass:
            time.sleep(REST_S)
        else:
            self._plan()
        if self._pass:
            for _ in range(self._writer.submit(self._fold, routine=True).result()):
                self._pass.popleft()
        return bool(self._pass)

    def _plan(self) -> None:
        by_series: dict[int, list[rollups.Queued]] = {}
        with self._database.read() as connection:
            for chunk in rollups.queued_chunks(connection, MAX_PASS_CHUNKS):
                by_series.setdefault(chunk.series_key, []).append(chunk)
        for queued in by_series.values():
            while queued:
                self._pass.append(keys := rollups.fitting(queued))
                del queued[: len(keys)]

    def _fold(self, connection: sa.Connection) -> int:
        """How many parts of the pass it got through."""
        deadline = time.monotonic() + SLICE_S
        for count, keys in enumerate(self._pass, 1):
            rollups.fold_chunks(connection, keys)
            if time.monotonic() > deadline:
                return count
        return len(self._pass)
