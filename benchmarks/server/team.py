"""Two servers on one PostgreSQL, each with half of a run's ranks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure
from benchmarks.server.fleet import Shape
from benchmarks.server.ingest import hang_figure
from benchmarks.server.trial import MEASURED_S, TARGET_DELAY_S, WARM_UP_S, trial
from support.postgres import Postgres

SHAPE = Shape(8192, steps_per_s=1)


def measure(folder: Path) -> Iterator[Figure]:
    with (
        contextlib.closing(Postgres(durable=True)) as postgres,
        trial(folder, SHAPE, servers=2, STALLWATCH_DB=postgres.empty_database()) as running,
    ):
        time.sleep(WARM_UP_S)
        before_s = _cpu_s_of_family(postgres.pid)
        load = running.bear(warm_up_s=0)
        percent = 100 * (_cpu_s_of_family(postgres.pid) - before_s) / MEASURED_S
        hang_s = running.hang_to_webhook_s()
    yield Figure(
        f"Two servers on PostgreSQL, {SHAPE.ranks:,} ranks",
        f"{load}; PostgreSQL {percent:.0f}% more",
        f"p99 {TARGET_DELAY_S:.0f} s",
        load.delay_s < TARGET_DELAY_S,
    )
    yield hang_figure(hang_s)


def _cpu_s_of_family(pid: int) -> float:
    parent, total_s = psutil.Process(pid), 0.0
    for process in (parent, *parent.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_s += sum(process.cpu_times()[:4])
    return total_s
