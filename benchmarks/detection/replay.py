"""Shows a simulated job to the real rules and tracking, as the store would at each moment."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.detection.simulation import Columns, Fault, Job, simulate
from stallwatch._core import wire
from stallwatch._core.columns import SeriesKind
from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.engine import apply_rules
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.incident import Change
from stallwatch_server.snapshot import TIME_SPAN_S, Process, Snapshot, Window
from stallwatch_server.store.series import windows
from stallwatch_server.store.series.rollups import WIDTHS

DELIVERY_S = 1.0  # agents send once a second
FOLDING_S = 5.0
_ALWAYS_FRESH = {"status": math.inf}


class Series:
    """A whole series, from which the window and the history of any moment are cut."""

    def __init__(self, lanes: list[str], columns: Columns, length: int, first_x: int = 1) -> None:
        self.lanes, self.columns = lanes, columns
        self._length, self._first_x = length, first_x
        self._buckets: dict[int, tuple[Columns, Columns]] = {}

    def window(self, count: int) -> Window:
        first = max(count - self._length, 0)
        x = np.arange(first, count, dtype=np.float64) + self._first_x
        return Window(
            self.lanes, x, {n: cells[:, first:count] for n, cells in self.columns.items()}
        )

    def history(self, count: int) -> Window:
        width = next(width for width in WIDTHS if count / width <= windows.MAX_BUCKETS)
        if width not in self._buckets:
            blocks = {
                name: cells[:, : cells.shape[1] // width * width].reshape(len(cells), -1, width)
                for name, cells in self.columns.items()
            }
            self._buckets[width] = (
                {name: cells.mean(axis=-1) for name, cells in blocks.items()},
                {name: cells.min(axis=-1) for name, cells in blocks.items()},
            )
        done = count // width
        means, lows = ({n: c[:, :done] for n, c in part.items()} for part in self._buckets[width])
        return Window(self.lanes, np.arange(done) * float(width) + self._first_x, means, lows)


class Replay:
    """``over_time`` and ``ranks`` may be changed before the first look."""

    def __init__(self, job: Job, fault: Fault | None = None) -> None:
        steps, replicas = simulate(job, fault)
        count = len(steps["step_ms"])
        self.times = steps["time"][0]
        length = windows.window_steps(float(np.median(steps["step_ms"][0])) / 1000, job.workers)
        self.over_steps: dict[SeriesKind, Series] = {
            "steps": Series([str(n) for n in range(count)], steps, length)
        }
        self.over_time: dict[SeriesKind, Series] = {}
        facts = wire.Facts()
        if replicas:
            lanes = [f"0/{n}" for n in range(job.workers)]
            self.over_steps["replicas"] = Series(lanes, replicas, length)
            facts = wire.Facts(replica_devices=list(range(job.workers)))
        self.ranks = [
            Process(n, f"node{n // 8}", 100 + n, received_at=_ALWAYS_FRESH, facts=facts)
            for n in range(count)
        ]
        for rank in range(count):
            self.change_rank(
                rank, layout=wire.Layout(coordinates=job.mesh.coordinates(rank, count))
            )

    def add_series(self, kind: SeriesKind, lanes: list[str], columns: Columns) -> None:
        """With a cell for each second."""
        self.over_time[kind] = Series(lanes, columns, TIME_SPAN_S, first_x=0)

    def change_rank(self, rank: int, **changes: Any) -> None:
        self.ranks[rank] = replace(self.ranks[rank], **changes)

    def snapshot(self, now: float) -> Snapshot:
        latest, history = {}, {}
        steps = np.searchsorted(self.times, [now - DELIVERY_S, now - FOLDING_S]).tolist()
        seconds = [max(int(now - DELIVERY_S), 0), max(int(now - FOLDING_S), 0)]
        for group, (delivered, folded) in ((self.over_steps, steps), (self.over_time, seconds)):
            for kind, series in group.items():
                latest[kind], history[kind] = series.window(delivered), series.history(folded)
        return Snapshot(len(self.ranks), self.ranks, windows=latest, history=history)

    def watch(
        self, times: Iterable[float], thresholds: Thresholds | None = None
    ) -> Iterator[tuple[float, Change]]:
        still_open: dict[str, Finding] = {}
        thresholds = thresholds or Thresholds()
        for now in times:
            snapshot, before = self.snapshot(now), list(still_open.values())
            for change in apply_rules(snapshot, before, now, thresholds, _fail):
                still_open[change.finding.id] = change.finding
                if change.finding.state != "open":
                    del still_open[change.finding.id]
                yield now, change


def _fail(rule: str) -> None:
    raise RuntimeError(f"the rule {rule} failed")
