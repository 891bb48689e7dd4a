"""Which GPUs a run is on, and the latest readings of those that live runs report."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from stallwatch._core.columns import Column
from stallwatch._core.wire import Gpu
from stallwatch_server.run_states import LIVE
from stallwatch_server.snapshot import Process, Snapshot, paced_s_of
from stallwatch_server.store.records.runs import Run, attempts_of, watched_runs
from stallwatch_server.store.records.snapshots import load_snapshot
from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.series.chunks import raw_extent, read_rows

_RECENT_S = 10


@dataclass(frozen=True)
class LiveGpu:
    host: str
    gpu: Gpu
    run: Run
    ranks: list[Process]  # on it, and not ended; ranks also report their hosts' other GPUs
    read_at: float
    readings: dict[Column, float]  # without those that are unknown
    paced_s: int  # by how much they may be older than usual


def gpus_of(snapshot: Snapshot, process: Process) -> list[Gpu]:
    replicas = filter(None, map(snapshot.gpu_named, process.facts.replica_gpu_uuids))
    return list({gpu.uuid: gpu for gpu in (*snapshot.gpus_of(process), *replicas)}.values())


def used_gpus(snapshot: Snapshot) -> dict[str, Gpu]:
    """By UUID."""
    return {gpu.uuid: gpu for process in snapshot.ranks for gpu in gpus_of(snapshot, process)}


def ranks_on(snapshot: Snapshot) -> dict[str, list[Process]]:
    """By the UUID of each GPU that the run uses."""
    found: dict[str, list[Process]] = {}
    for process in snapshot.ranks:
        for gpu in gpus_of(snapshot, process):
            found.setdefault(gpu.uuid, []).append(process)
    return found


def live_gpus(
    connection: sa.Connection, projects: Collection[str] | None, columns: list[Column]
) -> Iterator[LiveGpu]:
    """A GPU that two runs report comes twice."""
    for run in watched_runs(connection):
        if run.state in LIVE and (projects is None or run.project in projects):
            for attempt in attempts_of(connection, run.key)[-1:]:
                snapshot = load_snapshot(connection, attempt, [])
                on_it, paced_s = ranks_on(snapshot), paced_s_of(snapshot.ranks, snapshot.world_size)
                latest = _readings(connection, attempt.key, columns, _RECENT_S + paced_s)
                for uuid, (host, gpu) in snapshot.gpus.items():
                    ranks = [rank for rank in on_it.get(uuid, ()) if not rank.has_ended]
                    yield LiveGpu(host, gpu, run, ranks, *latest.get(uuid, (0.0, {})), paced_s)


def _readings(
    connection: sa.Connection, attempt_key: int, columns: list[Column], span_s: int
) -> dict[str, tuple[float, dict[Column, float]]]:
    source = find_series(connection, attempt_key, "gpu")
    if source is None or (extent := raw_extent(connection, source)) is None:
        return {}
    rows = read_rows(connection, source, [*columns], extent[1] - 1000 * span_s, extent[1])
    uuids, readings = list(source.lanes), {}
    for lane, row in {rows.lane[row]: row for row in np.argsort(rows.x)}.items():
        values = zip(columns, rows.values[:, row].tolist(), strict=True)
        readings[uuids[lane]] = rows.x[row] / 1000, {c: v for c, v in values if np.isfinite(v)}
    return readings
