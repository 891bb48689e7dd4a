"""The dashboard's charts of long and of wide runs, whole and zoomed, over HTTP."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure
from benchmarks.processes import Server, serving
from benchmarks.server.fleet import Shape, fleet_of
from benchmarks.server.history import add_run, filling
from benchmarks.server.ingest import RANKS
from benchmarks.server.traffic import STEPS_PER_S
from benchmarks.server.trial import WARM_UP_S

# Ranks, steps, and the last seconds that are stored as finely as live ones.
RUNS = {"long": (8, 1_000_000, 1000), "wide": (1024, 10_000, 100), "tenth": (8, 100_000, 1000)}
CHARTS = {
    "step time": ("series/steps", {"column": ["step_ms"]}),
    "GPU power": ("series/gpu", {"column": ["power_w", "power_limit_w"]}),
    "phases and lateness": ("anatomy", {}),
}
REQUESTS, SHORTEST_ZOOM_S = 60, 10
TARGET_MS, TARGET_UNDER_INGEST_MS = 100, 150


def measure(folder: Path) -> Iterator[Figure]:
    with filling(folder) as connection:
        ends = {name: add_run(connection, name, *RUNS[name]) for name in RUNS}
    with serving(folder) as server:
        for name, ended_at in ends.items():
            yield _figure(server, name, ended_at, "", TARGET_MS)
        with fleet_of(Shape(RANKS), [server.url]):
            time.sleep(WARM_UP_S)
            for name in ("long", "wide"):
                yield _figure(server, name, ends[name], " under ingest", TARGET_UNDER_INGEST_MS)


def _figure(server: Server, name: str, ended_at: float, load: str, target_ms: int) -> Figure:
    (ranks, steps, _), has_target = RUNS[name], name != "tenth"
    p95_ms = {chart: _p95_ms(server, name, chart, ended_at) for chart in CHARTS}
    slowest = max(p95_ms, key=lambda chart: p95_ms[chart])
    return Figure(
        f"Slowest chart of {ranks:,} ranks by {steps:,} steps{load}, p95",
        f"{p95_ms[slowest]:.0f} ms ({slowest})",
        f"{target_ms} ms" if has_target else "",
        p95_ms[slowest] < target_ms if has_target else None,
    )


def _p95_ms(server: Server, name: str, chart: str, ended_at: float) -> float:
    """A quarter of the requests are for the whole run; the others zoom in on its end."""
    (path, query), chance, times_ms = CHARTS[chart], random.Random(0), []
    most_zoom = RUNS[name][1] / STEPS_PER_S / SHORTEST_ZOOM_S
    for number in range(REQUESTS):
        span_s = SHORTEST_ZOOM_S * most_zoom ** chance.random()
        zoom = {"since": [str(ended_at - span_s)]} if number % 4 else {}
        began_at = time.monotonic()
        reply = server.http.get(f"/api/ui/runs/{name}/{path}", params={**query, **zoom})
        times_ms.append(1000 * (time.monotonic() - began_at))
        data = reply.raise_for_status().json()
        if not (data.get("times") or data.get("lateness")):
            raise RuntimeError(f"the chart {chart} is empty")
    return float(np.quantile(times_ms, 0.95))
