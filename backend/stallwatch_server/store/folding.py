"""Folds new rows into the rollups in short slices, so that no other write waits long.

Much of the cost is per series, and not per row. A server with many series therefore takes longer
over a pass, finds more rows of each in the next, and so keeps up.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from stallwatch_server import clock
from stallwatch_server.store.database import Database
from stallwatch_server.store.series import parcels, rollups
from stallwatch_server.store.writer import Writer

T = TypeVar("T")
INTERVAL_S, LONGEST_INTERVAL_S = 5.0, 20.0  # between passes over the chunks
SHARE = 0.015  # of a core; a pass that would take more comes later
SLICE_S, REST_S = 0.1, 0.3
MAX_PASS_CHUNKS, MAX_PASS_PARCELS = 200_000, 8192
PARCEL_WAIT_S = 120.0
BUSY_WAIT_S, LONGEST_YIELD_S = 0.7, 20.0


class Folder:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        is_mine: Callable[[str], bool] = lambda task: True,
        should_wait: Callable[[], bool] = bool,
    ) -> None:
        self._should_wait = should_wait
        self._database, self._writer, self._is_mine = database, writer, is_mine
        # By attempt, which is the order of their locks. The chunks in a list are of one series.
        self._chunks: deque[tuple[int, list[int]]] = deque()
        self._parcels: deque[int] = deque()
        self._planned_at, self._calm_at = -math.inf, time.monotonic()
        self._cost_s = 0.0  # of the present pass over the chunks

    def fold_slice(self) -> bool:
        """Says whether to call again."""
        if self._chunks or self._parcels:
            time.sleep(REST_S)
        else:
            self._plan()
        is_calm = self._writer.waited_s <= BUSY_WAIT_S and not self._should_wait()
        if is_calm:
            self._calm_at = time.monotonic()
        if is_calm or time.monotonic() - self._calm_at > LONGEST_YIELD_S:
            if self._chunks:
                self._fold_chunks()
            elif self._parcels:
                for _ in range(self._write(self._fold_parcels)):
                    self._parcels.popleft()
        return bool(self._chunks or self._parcels)

    def _plan(self) -> None:
        by_series: dict[tuple[int, int], list[rollups.Queued]] = {}
        with self._database.read() as connection:
            if time.monotonic() - self._planned_at >= min(self._cost_s / SHARE, LONGEST_INTERVAL_S):
                self._planned_at, self._cost_s = time.monotonic(), 0.0
                for chunk in rollups.queued_chunks(connection, MAX_PASS_CHUNKS):
                    by_series.setdefault((chunk.attempt_key, chunk.series_key), []).append(chunk)
            due_at = clock.now() - PARCEL_WAIT_S
            waiting = parcels.attempts_waiting_since(connection, due_at, MAX_PASS_PARCELS)
        self._parcels += (key for key in waiting if self._is_mine(f"rollups {key}"))
        for (attempt_key, series_key), queued in sorted(by_series.items()):
            while queued and self._is_mine(f"series {series_key}"):
                self._chunks.append((attempt_key, keys := rollups.fitting(queued)))
                del queued[: len(keys)]

    def _fold_chunks(self) -> None:
        began_s, parts = time.thread_time(), list[tuple[int, rollups.Folded]]()
        with self._database.read() as connection:
            while self._chunks and not (parts and time.thread_time() - began_s > SLICE_S / 2):
                attempt_key, keys = self._chunks.popleft()
                parts += ((attempt_key, one) for one in rollups.work_out(connection, keys))
        self._cost_s += 2 * (time.thread_time() - began_s)  # writing them takes as long again

        def save(connection: sa.Connection) -> None:
            for part in parts:
                rollups.save(connection, *part)

        self._write(save)

    def _fold_parcels(self, connection: sa.Connection) -> int:
        """Of how many attempts."""
        deadline = time.monotonic() + SLICE_S
        for count, attempt_key in enumerate(self._parcels, 1):
            rollups.fold_parcels(connection, attempt_key)
            if time.monotonic() > deadline:
                return count
        return len(self._parcels)

    def _write(self, work: Callable[[sa.Connection], T]) -> T:
        return self._writer.submit(work, routine=True, locks_itself=True).result()
