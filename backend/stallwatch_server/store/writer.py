"""The one thread that writes. Whatever arrives within an interval shares one commit.

Routine writes are the rows of healthy jobs and the upkeep. When they pile up, they are taken a
part at a time, and all other writes go ahead of them.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from stallwatch._core.wire import Ack
from stallwatch_server.store.damage import REMEDY, DamageError
from stallwatch_server.store.database import Database, reason_of
from stallwatch_server.store.ingest.batches import Delivery, store_deliveries
from stallwatch_server.store.series.catalog import Catalog

log = logging.getLogger(__name__)

T = TypeVar("T")
COMMIT_INTERVAL_S = 0.1
BUSY_JOBS, BUSY_FACTOR = 8, 3  # a commit has a fixed cost, so a busy writer makes fewer
LONGEST_COMMIT_S = 0.5  # of routine writes, at the pace of the last ones
FEWEST_ROUTINE_JOBS = 64
MOST_URGENT_JOBS = 512  # in one commit, as when all the ranks of a large job say hello
FAILING_FOR_S = 10.0  # longer than an agent waits before it tries again

_Task = Callable[[sa.Connection], Any]


class _Work(NamedTuple):
    what: _Task | Sequence[Delivery]
    is_exclusive: bool  # or else it takes the locks in ``store.locks``


_Job = tuple[_Work, Future[Any]]


def _take(queue: dict[Future[Any], _Work], limit: int) -> list[_Job]:
    return [(queue.pop(future), future) for future in list(itertools.islice(queue, limit))]


class Writer:
    """Every caller awaits its result before it submits more, and that bounds the queue."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._catalog = Catalog()
        self._failing_until = 0.0
        self.damage: str | None = None  # why it is failing, where waiting will not help
        self._changed = threading.Condition()
        self._urgent: dict[Future[Any], _Work] = {}
        self._routine: dict[Future[Any], _Work] = {}
        self._queued_at: dict[Future[Any], float] = {}  # until its commit, the oldest first
        self._routine_limit = FEWEST_ROUTINE_JOBS
        self._has_task = threading.Event()  # an urgent one
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def submit(
        self,
        work: Callable[[sa.Connection], T],
        *,
        routine: bool = False,
        locks_itself: bool = False,
    ) -> Future[T]:
        """The future is done after the commit. ``work`` may run twice, if a neighbour fails."""
        return self._enqueue(_Work(work, not locks_itself), routine)

    def store(self, *deliveries: Delivery) -> Future[list[Ack]]:
        """All of them, or none."""
        batches = [batch for delivery in deliveries for batch in delivery.batches]
        moves = any(batch.identity is not None for batch in batches)
        is_urgent = any(batch.is_urgent for batch in batches) and not deliveries[0].replayed
        return self._enqueue(_Work(deliveries, moves), routine=not is_urgent)

    def hurry(self, futures: Iterable[Future[Any]]) -> None:
        """For routine writes that an urgent one has to follow."""
        with self._changed:
            self._urgent.update((f, self._routine.pop(f)) for f in futures if f in self._routine)

    @property
    def backlog(self) -> int:
        return len(self._urgent) + len(self._routine)

    @property
    def waited_s(self) -> float:
        """By the oldest write that is not yet committed."""
        with self._changed:
            now = time.monotonic()
            return now - next(iter(self._queued_at.values()), now)

    @property
    def is_failing(self) -> bool:
        """A small write that succeeds proves nothing: on a full disk, updates in place still do."""
        return time.monotonic() < self._failing_until

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, work: _Work, routine: bool) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a caller that goes away does not undo its write
        with self._changed:
            (self._routine if routine else self._urgent)[future] = work
            self._queued_at[future] = time.monotonic()
            self._changed.notify()
            if callable(work.what) and not routine:
                self._has_task.set()
        return future

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.backlog or self._closing)
                if not self.backlog:
                    return
                self._has_task.clear()
                urgent = _take(self._urgent, MOST_URGENT_JOBS)
                routine = _take(self._routine, self._routine_limit)
                is_all = not self.backlog
            started, jobs = time.monotonic(), len(urgent) + len(routine)
            upkeep = [job for job in routine if callable(job[0].what)]
            rows = [job for job in routine if not callable(job[0].what)]
            if len(rows) + len(urgent) > BUSY_JOBS:
                self._write([job for job in urgent if callable(job[0].what)])
                self._write([job for job in urgent if not callable(job[0].what)])
                self._write_routine(rows)
            else:
                self._write(urgent + rows)
            for job in upkeep:
                self._write([job])
            if is_all and not self._closing:
                time.sleep(max(0.0, started + COMMIT_INTERVAL_S - time.monotonic()))
                if jobs > BUSY_JOBS:  # an alert takes several writes, and must not wait for each
                    self._has_task.wait(
                        started + BUSY_FACTOR * COMMIT_INTERVAL_S - time.monotonic()
                    )

    def _write_routine(self, group: list[_Job]) -> None:
        started = time.monotonic()
        self._write(group)
        if len(group) > BUSY_JOBS:
            fitting = len(group) * LONGEST_COMMIT_S / (time.monotonic() - started)
            self._routine_limit = max(int(fitting), FEWEST_ROUTINE_JOBS)

    def _write(self, group: list[_Job]) -> None:
        for part in self._split(group):
            self._commit(part)
        with self._changed:
            for _, future in group:
                del self._queued_at[future]

    def _split(self, group: list[_Job]) -> list[list[_Job]]:
        """Where servers can write side by side, plain rows do not wait in the exclusive lock."""
        parts = [group]
        if self._database.has_parallel_writers:
            parts = [[job for job in group if job[0].is_exclusive == x] for x in (True, False)]
        return [part for part in parts if part]

    def _commit(self, group: list[_Job]) -> None:
        began = False
        try:
            with self._database.write(
                exclusive=any(w.is_exclusive for w, _ in group)
            ) as connection:
                began = True
                results = self._execute(connection, group)
        except Exception as error:
            self._catalog.forget()
            if len(group) == 1 or not began:  # the database is away, and no job is at fault
                self._note_failure(error)
                for _, future in group:
                    future.set_exception(error)
            else:  # find the job at fault, and spare the others
                self._commit(group[: len(group) // 2])
                self._commit(group[len(group) // 2 :])
        else:
            for future, result in results:
                future.set_result(result)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, sa.exc.OperationalError):
            damage = error.reason if isinstance(error, DamageError) else None
            if damage and (damage != self.damage or not self.is_failing):
                log.error("%s (%s). %s", damage, self._database, REMEDY)
            elif not self.is_failing:
                log.error("the database takes no writes: %s", reason_of(error))
            self.damage = damage
            self._failing_until = time.monotonic() + FAILING_FOR_S

    def _execute(
        self, connection: sa.Connection, group: list[_Job]
    ) -> list[tuple[Future[Any], Any]]:
        results = [(future, work(connection)) for (work, _), future in group if callable(work)]
        parts = {future: own for (own, _), future in group if not callable(own)}
        deliveries = list(itertools.chain.from_iterable(parts.values()))
        acks = iter(store_deliveries(connection, self._catalog, deliveries))
        return results + [(f, list(itertools.islice(acks, len(own)))) for f, own in parts.items()]
