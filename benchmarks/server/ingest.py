"""One server on SQLite, with its rules on, under 1,024 ranks that make ten steps a second."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.server.fleet import Shape
from benchmarks.server.trial import TARGET_DELAY_S, TARGET_HANG_S, Load, trial

RANKS = 1024
TARGET_PERCENT, TARGET_MB, TARGET_BYTES = 15, 400, 100


def measure(folder: Path) -> Iterator[Figure]:
    with trial(folder, Shape(RANKS)) as running:
        load, hang_s = running.bear(), running.hang_to_webhook_s()
        steps = running.servers[0].http.get("/api/v1/runs").json()["runs"][0]["steps"]
    yield load_figure(RANKS, load, TARGET_PERCENT, TARGET_MB)
    yield hang_figure(hang_s)
    with contextlib.closing(sqlite3.connect(folder / "stallwatch.db")) as database:
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        stacks = "SELECT sum(length(body)) FROM reports WHERE kind = 'stall'"
        size_bytes, stack_bytes = (database.execute(sql).fetchone()[0] for sql in (size, stacks))
    each = (size_bytes - stack_bytes) / (RANKS * steps)
    yield Figure(
        "Stored per step and rank, with telemetry, rollups and indexes",
        f"{each:.0f} bytes",
        f"{TARGET_BYTES} bytes",
        each <= TARGET_BYTES,
    )


def measure_without_relays(folder: Path) -> Iterator[Figure]:
    with trial(folder, Shape(RANKS, "ranks")) as running:
        yield Figure(f"{RANKS:,} ranks with a connection each", str(running.bear()))


def load_figure(ranks: int, load: Load, percent: float, mb: float) -> Figure:
    return Figure(
        f"One server on SQLite, {ranks:,} ranks",
        str(load),
        f"{percent}%, {mb} MB, {TARGET_DELAY_S:.0f} s",
        load.percent <= percent and load.peak_mb <= mb and load.delay_s < TARGET_DELAY_S,
    )


def hang_figure(hang_s: float) -> Figure:
    what = "a hang among them, onset to webhook"
    return Figure(what, f"{hang_s:.1f} s", f"{TARGET_HANG_S} s", hang_s <= TARGET_HANG_S)
