"""Keeps each run's hours in the database, so that a project's are one sum and outlast retention."""

from __future__ import annotations

import functools
import logging
import time

import sqlalchemy as sa

from stallwatch_server.hours.accounting import account, by_hour
from stallwatch_server.hours.evidence import evidence_of
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import hours
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

INTERVAL_S = 2.0
WORK_S = 0.2  # in each interval, and then the run at hand is finished
# A live run is counted again after this share of its age, within these limits.
AGE_SHARE, SHORTEST_REST_S, LONGEST_REST_S = 0.02, 3.0, 60.0
ONE_RUN_SHARE, ALL_RUNS_SHARE = 0.01, 0.02  # of a core


class Bookkeeper:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database, self._writer = database, writer
        self._resting: dict[tuple[int, str, bool], float] = {}  # until when
        self._has_logged = False

    def count_some(self, now: float) -> None:
        """The runs that have changed since they were counted. One that ends gets no rest."""
        self._resting = {key: until for key, until in self._resting.items() if until > now}
        with self._database.read() as connection:
            changed = hours.changed_runs(connection)
        share = min(ONE_RUN_SHARE, ALL_RUNS_SHARE / max(sum(run.watched for run in changed), 1))
        deadline, stored = time.thread_time() + WORK_S, []
        for run in changed:
            if (key := (run.key, run.state, run.watched)) in self._resting:
                continue
            began_s = time.thread_time()
            try:
                with self._database.read() as connection:
                    ledger = ledger_of(connection, run, now)
                stored.append(self._writer.submit(functools.partial(hours.save, ledger=ledger)))
                rest_s = max(AGE_SHARE * (run.heard_at - run.started_at), SHORTEST_REST_S)
            except sa.exc.OperationalError:
                raise
            except Exception:
                rest_s = LONGEST_REST_S
                if not self._has_logged:
                    self._has_logged = True
                    log.exception("counting hours failed, first on the run %s", run.id)
            paced_s = (time.thread_time() - began_s) / share
            self._resting[key] = now + max(min(rest_s, LONGEST_REST_S), paced_s)
            if time.thread_time() > deadline:
                break
        for future in stored:
            future.result()


def ledger_of(connection: sa.Connection, run: hours.ChangedRun, now: float) -> hours.Ledger:
    known = {found.attempt.number: found for found in evidence_of(connection, run.key)}
    entries = [
        hours.Entry(
            attempt_key=known[one.attempt.number].key,
            on_gpus=one.on_gpus,
            seconds_by_hour=by_hour(one.slices),
            only_if_new=known[one.attempt.number].has_lost_its_steps,
            note=hours.AttemptNote(
                one.attempt.number, one.attempt.resumed_from_step, one.repeated_steps
            ),
        )
        for one in account((found.attempt for found in known.values()), now)
    ]
    return hours.Ledger(run, entries, now)
