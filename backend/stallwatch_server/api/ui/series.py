"""Downsampled series for the dashboard's line charts."""

from __future__ import annotations

import itertools
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query

from stallwatch._core.columns import LoggedName, SeriesKind
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.replies import Band, Line, Lines, NonFinite, NonFiniteValue, Series
from stallwatch_server.api.ui.window import Window, lane_order, lower_median, mean_by_lane
from stallwatch_server.services import Server
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.charts import Reading, means
from stallwatch_server.store.series.non_finite import non_finite_values
from stallwatch_server.store.series.packing import LOGGED, NON_FINITE, TIME_COLUMN, Floats

router = APIRouter(prefix="/api/ui")

MAX_LINES = 8
MAX_OUTLIERS = 3
MAX_NON_FINITE_VALUES = 20_000
# An outlier strays from the median this many times as far as the usual lane does.
OUTLIER_FACTOR = 4.0
OUTLIER_MIN_SHARE = 0.05  # of the median, or identical lanes would make outliers of noise


@router.get("/runs/{run_id}/series/{kind}")
def read_series(
    server: Server,
    run_id: str,
    read: Window,
    kind: SeriesKind,
    column: Annotated[list[LoggedName], Query(max_length=16, default_factory=list)],
    keep: Annotated[list[str], Query(max_length=MAX_LINES, default_factory=list)],
    only: Annotated[list[str], Query(max_length=64, default_factory=list)],
    points: Annotated[int, Query(ge=1, le=2000)] = 240,
    attempt: int | None = None,
    each_non_finite: bool = False,
) -> Series:
    """For each column, a line for each lane, or for many lanes a band and a few lines.

    ``keep`` names lanes that get a line in any case. ``only`` leaves out all other lanes.
    ``each_non_finite`` adds the single values behind the first column's marks.
    """
    if (reading := read(kind, column, points)) is None:
        return Series()
    order = [at for at in lane_order(reading.lanes) if not only or reading.lanes[at] in only]
    columns = {c: _lines(b, reading.lanes, order, keep) for c, b in reading.columns.items()}
    if kind == LOGGED and (marks := read(NON_FINITE, column, points)):
        for name in columns.keys() - {TIME_COLUMN}:
            columns[name].non_finite = _non_finite(marks, name)
    if each_non_finite and column and (marked := columns[column[0]].non_finite):
        steps = [range(mark.first_step, mark.last_step + 1) for mark in marked]
        with server.database.read() as connection:
            if chosen := attempt_or_404(connection, run_or_404(connection, run_id), attempt):
                found = non_finite_values(connection, chosen.key, column[0], steps)
                columns[column[0]].non_finite_values = [
                    NonFiniteValue(**value._asdict())
                    for value in itertools.islice(found, MAX_NON_FINITE_VALUES)
                ]
    return series_of(reading, columns)


def series_of(reading: Reading, columns: dict[str, Lines]) -> Series:
    return Series(
        times=reading.times.tolist(),
        steps=None if reading.steps is None else reading.steps.tolist(),
        step_ranges=None if reading.step_ranges is None else reading.step_ranges.tolist(),
        columns=columns,
    )


def _non_finite(marks: Reading, name: str) -> list[NonFinite]:
    """On any lane, whether or not that gets a line."""
    steps, order, found = marks.columns[name], np.array(lane_order(marks.lanes)), []
    for bucket in np.flatnonzero(steps.count.any(axis=1)):
        lanes = order[steps.count[bucket, order] > 0]
        found.append(
            NonFinite(
                time=marks.times[bucket],
                first_step=int(steps.low[bucket].min()),
                last_step=int(steps.high[bucket].max()),
                lanes=[marks.lanes[at] for at in lanes[:MAX_LINES]],
                lane_count=len(lanes),
            )
        )
    return found


def _lines(buckets: Buckets, lanes: list[str], order: list[int], keep: list[str]) -> Lines:
    mean, has_data = means(buckets), buckets.count.sum(axis=0) > 0
    drawn = present = [at for at in order if has_data[at]]
    band = None
    if len(present) > MAX_LINES:
        median = lower_median(mean[:, present])
        band = Band(
            lanes=len(present),
            low=buckets.low[:, present].min(axis=1).tolist(),
            mean=median.tolist(),
            high=buckets.high[:, present].max(axis=1).tolist(),
        )
        outliers = [present[at] for at in _outliers(mean[:, present], median)]
        drawn = [at for at in present if lanes[at] in keep or at in outliers][:MAX_LINES]
    arrays = {"low": buckets.low, "mean": mean, "high": buckets.high}
    lines = [
        Line(lane=lanes[at], **{name: array[:, at].tolist() for name, array in arrays.items()})
        for at in drawn
    ]
    return Lines(lines=lines, band=band)


def _outliers(values: Floats, median: Floats) -> list[int]:
    distance = mean_by_lane(np.abs(values - median[:, None]))
    usual = max(
        OUTLIER_FACTOR * float(np.median(distance)),
        OUTLIER_MIN_SHARE * float(np.nanmean(np.abs(median))),
    )
    return [int(at) for at in np.argsort(-distance)[:MAX_OUTLIERS] if distance[at] > usual]
