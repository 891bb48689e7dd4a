"""Many runs of one rank each, as in a sweep. They cost far more than as many ranks of one run."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.server.fleet import Shape
from benchmarks.server.ingest import hang_figure
from benchmarks.server.trial import TARGET_DELAY_S, trial

RUNS, MEASURED_S = 1000, 600
TARGET_PERCENT = 50


def measure(folder: Path) -> Iterator[Figure]:
    with trial(folder, Shape(RUNS, "runs")) as running:
        load, hang_s = running.bear(MEASURED_S), running.hang_to_webhook_s()
    yield Figure(
        f"{RUNS:,} one-rank runs, for {MEASURED_S // 60} minutes",
        str(load),
        f"{TARGET_PERCENT}%, {TARGET_DELAY_S:.0f} s",
        load.percent <= TARGET_PERCENT and load.delay_s < TARGET_DELAY_S,
    )
    yield hang_figure(hang_s)
