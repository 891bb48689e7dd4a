"""Judging and showing a healthy run from the database, after it has paused many times."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import msgspec
import sqlalchemy as sa

from benchmarks.figures import Figure
from benchmarks.server.traffic import Rank
from stallwatch._core.findings import Finding
from stallwatch_server.access.projects import ANYONE
from stallwatch_server.api.ui import run_detail
from stallwatch_server.commands.serve import collect_garbage_rarely
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.store.database import Database
from stallwatch_server.store.ingest.batches import Delivery, store_deliveries
from stallwatch_server.store.ingest.packed_batch import pack_batch
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.records import findings, runs
from stallwatch_server.store.series.catalog import Catalog
from stallwatch_server.store.writer import Writer

RANKS, PAUSES, SECONDS, REPEATS = 1024, 2000, 30, 9
RUN_ID, NOW = "paused", 10_000.0


def measure(folder: Path) -> Iterator[Figure]:
    collect_garbage_rarely()  # as a server does
    with (
        contextlib.closing(Database(f"sqlite:///{folder}/stallwatch.db")) as database,
        contextlib.closing(Writer(database)) as writer,
    ):
        with database.write() as connection:
            _fill(connection)
        judge = Judge(database, writer, Thresholds(), 0)
        judged_ms = _cpu_ms(lambda: judge.judge_all(NOW))
        shown_ms = _cpu_ms(lambda: run_detail._detail(database, ANYONE, RUN_ID, None, None))
    yield Figure(
        f"{RANKS:,} ranks with old stacks, after {PAUSES:,} pauses",
        f"{judged_ms:.0f} ms to judge, {shown_ms:.0f} ms for its page",
    )


def _cpu_ms(work: Callable[[], object]) -> float:
    took_s = []
    for _ in range(REPEATS):
        began_s = time.process_time()
        work()
        took_s.append(time.process_time() - began_s)
    return 1000 * median(took_s)


def _fill(connection: sa.Connection) -> None:
    ranks, catalog = [Rank(RUN_ID, number, RANKS) for number in range(RANKS)], Catalog()
    keys = [register(connection, rank.hello(), NOW - SECONDS)[0] for rank in ranks]
    for second in range(1, SECONDS + 1):
        deliveries = []
        for rank, key in zip(ranks, keys, strict=True):
            batch = rank.training(second)
            batch.stall = rank.stall(False) if second == 1 else None
            deliveries.append(Delivery(key, [pack_batch(batch)], NOW - SECONDS + second))
        store_deliveries(connection, catalog, deliveries)
    [run] = runs.watched_runs(connection)
    [attempt] = runs.attempts_of(connection, run.key)
    threads = msgspec.to_builtins(ranks[0].stall(False).threads)
    for number in range(PAUSES):
        pause = Finding(
            kind="pause",
            cause="busy",
            severity="info",
            title="Rank 0 is busy; no step for 40 s",
            advice="",
            evidence={"stacks": [{"ranks": list(range(RANKS)), "threads": threads}]},
            id=f"pause-{number}",
            rule="hang",
            state="resolved",
            opened_at=number,
            confirmed_at=number,
            resolved_at=number,
        )
        findings.save(connection, run.key, attempt.key, pause)
