"""Fills a database with finished runs, through the server's own storage code."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from benchmarks.server.traffic import STEPS_PER_S, Rank
from stallwatch._core import wire
from stallwatch_server.store.database import Database
from stallwatch_server.store.ingest.batches import Delivery, store_deliveries
from stallwatch_server.store.ingest.packed_batch import pack_batch
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.schema import attempts, runs
from stallwatch_server.store.series import rollups
from stallwatch_server.store.series.catalog import Catalog
from stallwatch_server.store.series.packing import PackedTable

COMMITS_PER_S = 4
BULK_RANK_SECONDS = 32_768


@contextlib.contextmanager
def filling(home: Path) -> Iterator[sa.Connection]:
    database = Database(f"sqlite:///{home}/stallwatch.db")
    with contextlib.closing(database), database.write() as connection:
        yield connection
        while rollups.fold(connection):
            pass
        connection.execute(runs.update().values(state="finished", watched=False))
        connection.execute(attempts.update().values(watched=False))


def add_run(connection: sa.Connection, run_id: str, size: int, steps: int, fine_s: int) -> float:
    """Returns when it ended. Its last ``fine_s`` seconds come in as many commits as live ones
    would. To save time, the earlier ones come in bulk, and repeat their figures.
    """
    seconds, ended_at, catalog = steps // STEPS_PER_S, time.time() - 60, Catalog()
    began_at, ranks = ended_at - seconds, [Rank(run_id, number, size) for number in range(size)]
    keys = [register(connection, rank.hello(), began_at)[0] for rank in ranks]
    commit_of = [random.Random(number).randrange(COMMITS_PER_S) for number in range(size)]
    second = 0
    while second < seconds:
        length = max(1, min(BULK_RANK_SECONDS // size, seconds - fine_s - second))
        first, second = second + 1, second + length
        commits: dict[int, list[Delivery]] = {}
        for rank, key in zip(ranks, keys, strict=True):
            batch = rank.training(first)
            batch.ending = wire.Ending() if second == seconds else None
            rank.step = second * STEPS_PER_S
            packed = pack_batch(batch)._replace(step=rank.step)
            if length > 1:
                packed.tables[:] = [_repeated(table, length) for table in packed.tables]
            commit = commits.setdefault(commit_of[rank.number] if length == 1 else 0, [])
            commit.append(Delivery(key, [packed], began_at + second))
        for deliveries in commits.values():
            store_deliveries(connection, catalog, deliveries)
    return ended_at


def _repeated(table: PackedTable, seconds: int) -> PackedTable:
    header, lane, packed = table
    rows = np.frombuffer(packed).reshape(STEPS_PER_S if header.has_steps else 1, -1)
    advance = np.zeros(rows.shape[1])
    advance[:2] = 1, STEPS_PER_S * header.has_steps
    return header, lane, (rows + np.arange(seconds)[:, None, None] * advance).tobytes()
