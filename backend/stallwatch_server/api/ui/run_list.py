"""The list of runs, troubled ones first."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from stallwatch_server import clock
from stallwatch_server.access import Viewer
from stallwatch_server.api.layout import layout_summary
from stallwatch_server.api.replies import (
    ListedFinding,
    Run,
    RunChoices,
    RunList,
    RunRow,
    Trend,
    Verdict,
)
from stallwatch_server.api.ui.anatomy import STEP_MS
from stallwatch_server.api.ui.lull import lull_of
from stallwatch_server.api.ui.push import pushed, refresh_s_for
from stallwatch_server.api.ui.training import describe_training
from stallwatch_server.api.ui.verdict import ranked_findings, verdict
from stallwatch_server.run_states import ENDED, RunState
from stallwatch_server.services import Server
from stallwatch_server.snapshot import Snapshot
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import search
from stallwatch_server.store.records.gpus import used_gpus
from stallwatch_server.store.records.runs import Attempt, attempts_of, find_run
from stallwatch_server.store.records.search import Search
from stallwatch_server.store.records.snapshots import load_launchers, load_snapshot
from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.series.charts import downsample, means

router = APIRouter(prefix="/api/ui")

MAX_CHOICES = 50
SPARKLINE_POINTS = 32
TREND_REFRESH_S = 5
_Words = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]


class Choice(BaseModel):
    search: _Words = ""
    project: _Words = ""
    state: Literal["", "trouble", RunState] = ""
    page: int = Field(1, ge=1, le=10**6)
    page_size: int = Field(25, ge=1, le=200)


@router.get("/runs")
def read_runs(server: Server, viewer: Viewer, choice: Annotated[Choice, Query()]) -> RunList:
    now, wanted = clock.now(), Search(choice.search, choice.state, choice.project)
    rows = range((choice.page - 1) * choice.page_size, choice.page * choice.page_size)
    with server.database.read() as connection:
        ids, matches = search.search_runs(connection, viewer.projects, wanted, now, rows)
        counts = search.tallies(connection, viewer.projects, now)
        projects = search.project_names(connection, viewer.projects)
    runs = [row for run_id in ids if (row := _row(server.database, run_id))]
    return RunList(
        runs=runs,
        counts=counts,
        matches=matches,
        page_size=choice.page_size,
        projects=projects,
        behind=server.lag.notice,
    )


router.add_api_websocket_route("/live/runs", pushed(read_runs))


@router.websocket("/live/choices")
@pushed
def follow_choices(server: Server, viewer: Viewer, words: _Words = "") -> RunChoices:
    """Bare runs, for a menu: the first of those that have these words."""
    with server.database.read() as connection:
        wanted, rows = Search(words), range(MAX_CHOICES)
        ids, matches = search.search_runs(connection, viewer.projects, wanted, clock.now(), rows)
        found = filter(None, (find_run(connection, run_id) for run_id in ids))
        return RunChoices(runs=[Run.model_validate(run) for run in found], matches=matches)


def _row(database: Database, run_id: str) -> RunRow | None:
    with database.read() as connection:
        if (run := find_run(connection, run_id)) is None:
            return None
        attempts = attempts_of(connection, run.key)
        ranked = ranked_findings(connection, run, attempts, attempts[-1] if attempts else None)
        launchers = [] if attempts else load_launchers(connection, run.key)
    # A running job's silence is news too.
    as_of = clock.now() if run.state == "running" else run.heard_at
    refresh_s = refresh_s_for(attempts[-1].world_size if attempts else 1, TREND_REFRESH_S)
    edition = (bool(attempts and attempts[-1].steps), as_of // refresh_s)
    latest = replace(attempts[-1], steps=0) if attempts else None  # steps would defeat the cache
    trend, lull = _trend(database, latest, run.state, edition)
    if launchers:
        lull = lull_of(Snapshot(0, [], launchers), clock.now())
    summed_up = verdict(run, run.state, ranked, lull)
    own = (f for f in ranked if (f.current and not f.loop_id) or f.id == summed_up.finding_id)
    shown = [ListedFinding(**vars(finding)) for finding in own]
    return RunRow(**vars(run), **vars(trend), verdict=summed_up, findings=shown)


@functools.lru_cache(maxsize=1024)
def _trend(
    database: Database, attempt: Attempt | None, state: RunState, edition: object
) -> tuple[Trend, Verdict | None]:
    """The costly part of a row, and its lull. Worked out again only when ``edition`` changes."""
    now = clock.now()
    with database.read() as connection:
        snapshot = load_snapshot(connection, attempt, [])
        steps = attempt and find_series(connection, attempt.key, "steps")
        reading = steps and downsample(connection, steps, [STEP_MS], SPARKLINE_POINTS)
        lull = lull_of(snapshot, now)
        training = describe_training(connection, attempt, snapshot, state, lull)
    # The first bucket holds the warm-up, which would flatten the rest.
    slowest = np.fmax.reduce(means(reading.columns[STEP_MS]), axis=1)[1:] if reading else []
    sparkline = [round(float(ms), 3) for ms in slowest if np.isfinite(ms)]
    recent_ms = float(np.median(sparkline[-3:])) if sparkline else 0.0
    gpus = used_gpus(snapshot)
    simulated = any(gpu.simulated for gpu in gpus.values())
    rate = 1000 / recent_ms if recent_ms > 0 and (lull is None or state in ENDED) else None
    trend = Trend(
        gpus=len(gpus),
        simulated=simulated,
        step_ms=sparkline,
        steps_per_s=rate,
        layout=layout_summary(snapshot),
        training=training,
    )
    return trend, lull
