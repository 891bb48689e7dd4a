"""One server on SQLite, with its rules on, under 2,048 hosts of 8 ranks at a step a second."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.server.fleet import Shape
from benchmarks.server.ingest import hang_figure, load_figure
from benchmarks.server.trial import trial

SHAPE = Shape(16_384, steps_per_s=1)
MEASURED_S = 300  # by then the rules' windows are full
TARGET_PERCENT, TARGET_MB = 100, 1500


def measure(folder: Path) -> Iterator[Figure]:
    began_at = time.monotonic()
    with trial(folder, SHAPE) as running:
        joined_s = time.monotonic() - began_at
        load, hang_s = running.bear(MEASURED_S), running.hang_to_webhook_s()
        hung_mb = running.peak_mb()
    yield load_figure(SHAPE.ranks, load, TARGET_PERCENT, TARGET_MB)
    yield hang_figure(hang_s)
    yield Figure("memory by then", f"{hung_mb:.0f} MB", f"{TARGET_MB} MB", hung_mb <= TARGET_MB)
    yield Figure("until the server had started and all had joined", f"{joined_s:.0f} s")
