"""A run's headline figures: its progress, its loss and its tokens a second."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import sqlalchemy as sa
from fastapi import APIRouter

from stallwatch._core.columns import Column
from stallwatch._core.lanes import WorkerLane
from stallwatch._core.places import Place
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.replies import Line, Lines, Series, Training, Verdict
from stallwatch_server.api.ui.anatomy import STEP_MS, seats_of
from stallwatch_server.api.ui.progress import describe_progress
from stallwatch_server.api.ui.series import series_of
from stallwatch_server.api.ui.window import Window
from stallwatch_server.loss import Loss
from stallwatch_server.run_states import ENDED, RunState
from stallwatch_server.services import Server
from stallwatch_server.snapshot import Snapshot
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.series.charts import downsample, full_extent, means
from stallwatch_server.store.series.latest import latest_loss
from stallwatch_server.store.series.packing import Floats

router = APIRouter(prefix="/api/ui")

TOKENS: Column = "tokens"
CHART_POINTS = 240
RECENT_STEPS, RECENT_POINTS = 128, 8


def describe_training(
    connection: sa.Connection,
    attempt: Attempt | None,
    snapshot: Snapshot,
    state: RunState,
    lull: Verdict | None,
) -> Training:
    if attempt is None:
        return Training()
    is_moving = state in ENDED or lull is None
    loss = latest_loss(connection, attempt.key)
    # Runs from before the series of non-finite values have only the first such step.
    if loss and (step := first_non_finite(snapshot).get(loss.name, 0)) > loss.step:
        loss = Loss(loss.name, step, None)
    # A rate from before the trouble would make a stalled run look live.
    has_rate = is_moving and state not in ("hung", "no_contact")
    return Training(
        progress=describe_progress(snapshot, state, is_moving, is_restart=attempt.number > 0),
        loss=loss,
        tokens_per_s=_recent_token_rate(connection, attempt, snapshot) if has_rate else None,
    )


def first_non_finite(snapshot: Snapshot) -> dict[str, int]:
    """By logged name, the first such step on any rank."""
    events = [event for rank in snapshot.ranks for event in rank.status.first_non_finite.items()]
    return dict(sorted(events, reverse=True))


@router.get("/runs/{run_id}/token-rate")
def read_token_rate(
    server: Server, run_id: str, read: Window, attempt: int | None = None
) -> Series:
    """One line, for the job as a whole."""
    with server.database.read() as connection:
        run = run_or_404(connection, run_id)
        chosen = attempt_or_404(connection, run, attempt)
    if (steps := read("steps", [TOKENS, STEP_MS], CHART_POINTS)) is None:
        return Series()
    seats = seats_of(server.database, run, chosen, len(steps.lanes))
    rates = _token_rates(steps.columns, steps.lanes, {r: seat.place for r, seat in seats.items()})
    values = rates.tolist()
    lines = [Line(lane="all", low=values, mean=values, high=values)]
    found = Lines(lines=lines if np.isfinite(rates).any() else [], band=None)
    return series_of(steps, {TOKENS: found})


def _recent_token_rate(
    connection: sa.Connection, attempt: Attempt, snapshot: Snapshot
) -> float | None:
    """A median, so that neither warm-up nor one checkpoint sways it."""
    steps = find_series(connection, attempt.key, "steps")
    if steps is None or TOKENS not in steps.columns or not (ends := full_extent(connection, steps)):
        return None
    found = downsample(connection, steps, [TOKENS, STEP_MS], RECENT_POINTS, ends[1] - RECENT_STEPS)
    rates = _token_rates(found.columns, list(steps.lanes), snapshot.places) if found else ()
    known = [rate for rate in rates if np.isfinite(rate)]
    return float(np.median(known)) if known else None


def _token_rates(
    columns: Mapping[str, Buckets], lanes: Sequence[str], places: Mapping[int, Place]
) -> Floats:
    """For each bucket, of all ranks. Those that share a batch count once."""

    def has_own_batch(lane: str) -> bool:
        worker = WorkerLane.parse(lane)
        place = places.get(worker.rank, Place()) if worker else Place()
        return not (place.tensor or place.stage)

    counted = np.array([*map(has_own_batch, lanes)]) & columns[TOKENS].count.any(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = (1000 * means(columns[TOKENS]) / means(columns[STEP_MS]))[:, counted]
        known = np.isfinite(rates)
        # A rank whose rows are still on their way is taken to be like the others.
        result: Floats = rates.sum(axis=1, where=known) / known.sum(axis=1) * counted.sum()
    return result
