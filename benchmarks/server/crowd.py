"""A hang in one of many runs of one rank each, which cost far more than as many ranks of one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.server.hang import TARGET_S, time_to_webhook_s

RUNS, TRAINING_S, TRIALS = 200, 30, 3


def measure(folder: Path) -> Iterator[Figure]:
    times_s = [
        time_to_webhook_s(folder / str(trial), RUNS, TRAINING_S, apart=True)
        for trial in range(TRIALS)
    ]
    yield Figure(
        f"A hang in one of {RUNS} one-rank runs, onset to webhook",
        f"{min(times_s):.1f} to {max(times_s):.1f} s",
        f"{TARGET_S} s",
        max(times_s) <= TARGET_S,
    )
