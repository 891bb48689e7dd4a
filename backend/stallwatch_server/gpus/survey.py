"""Keeps the GPUs' histories up with the runs, away from ingest and within a share of a core."""

from __future__ import annotations

import logging
import time
from concurrent.futures import Future

import sqlalchemy as sa

from stallwatch_server import clock
from stallwatch_server.gpus.evidence import survey_of
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import gpu_surveys
from stallwatch_server.store.records.gpu_surveys import ChangedRun
from stallwatch_server.store.records.runs import attempts_of
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

INTERVAL_S = 1.0
WORK_S = 0.03  # in each interval, and then the run at hand is finished
ONE_RUN_SHARE = 0.005  # of a core
LONGEST_REST_S = 20.0  # unless all live runs together would then take more than this share:
ALL_RUNS_SHARE = 0.02


class Surveyor:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database, self._writer = database, writer
        self._resting: dict[tuple[int, bool], float] = {}  # until when
        self._has_logged = False

    def survey_some(self) -> None:
        """The runs that have changed since they were surveyed."""
        now = time.monotonic()
        self._resting = {key: until for key, until in self._resting.items() if until > now}
        with self._database.read() as connection:
            changed = gpu_surveys.changed_runs(connection)
        live_runs = sum(run.watched for run in changed)
        deadline, stored = time.thread_time() + WORK_S, []
        for run in changed:
            if (key := (run.key, run.watched)) in self._resting:
                continue
            began_s = time.thread_time()
            stored.append(self._survey(run))
            cost_s = time.thread_time() - began_s
            rest_s = min(cost_s / ONE_RUN_SHARE, LONGEST_REST_S)
            self._resting[key] = now + max(rest_s, cost_s * live_runs / ALL_RUNS_SHARE)
            if time.thread_time() > deadline:
                break
        for future in filter(None, stored):
            future.result()

    def salvage(self, run_key: int) -> None:
        """Whatever a run has reported since its last survey, before its rows are removed."""
        with self._database.read() as connection:
            run = gpu_surveys.changed_run(connection, run_key)
        if run is not None and (stored := self._survey(run)):
            stored.result()

    def _survey(self, run: ChangedRun) -> Future[None] | None:
        """A run that cannot be read holds up no other."""
        try:
            with self._database.read() as connection:
                versions = gpu_surveys.attempt_versions(connection, run.key)
                changed = dict(versions.items() - (run.versions or {}).items())
                surveys = [
                    survey_of(connection, run.key, attempt)
                    for attempt in (attempts_of(connection, run.key) if changed else ())
                    if str(attempt.key) in changed
                ]
        except sa.exc.OperationalError:
            raise
        except Exception:
            if not self._has_logged:
                self._has_logged = True
                log.exception("the GPUs of a run could not be recorded")
            return None
        now = clock.now()
        return self._writer.submit(lambda c: gpu_surveys.save(c, run, surveys, versions, now))
