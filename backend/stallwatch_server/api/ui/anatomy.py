"""Where each worker's step goes, and who is late."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
from fastapi import APIRouter

from stallwatch._core import phases
from stallwatch._core.columns import Column, column_of
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.replies import Anatomy, Bar, MeanStep, RunName
from stallwatch_server.api.ui.lateness import Seat, lateness, peer_groups
from stallwatch_server.api.ui.push import refresh_s_for
from stallwatch_server.api.ui.window import Window, lane_order, mean_by_lane
from stallwatch_server.services import Server
from stallwatch_server.store.database import Database
from stallwatch_server.store.records.runs import Attempt, Run
from stallwatch_server.store.records.snapshots import load_snapshot
from stallwatch_server.store.series.charts import Reading, means

router = APIRouter(prefix="/api/ui")

STEP_MS: Column = "step_ms"
PHASES: tuple[phases.Phase, ...] = (
    phases.DATA,
    *phases.COMPUTE,
    *phases.DATA_PARALLEL,
    phases.EVAL,
    phases.WAIT,
)
POINTS = 96
MAX_BARS = 8
BUSIEST_BARS = 4  # of more ranks than that
SEATS_REFRESH_S = 10
_MIN_BUCKETS_TO_SKIP_WARM_UP = 4


@router.get("/runs/{run_id}/anatomy")
def read_anatomy(
    server: Server, run_id: str, read: Window, attempt: int | None = None, order: str = ""
) -> Anatomy:
    """An ``order`` that this job does not offer gives way to the default."""
    with server.database.read() as connection:
        found = run_or_404(connection, run_id)
        chosen = attempt_or_404(connection, found, attempt)
    run = RunName.model_validate(found)
    steps = read("steps", [STEP_MS, *map(column_of, PHASES)], POINTS)
    if steps is None or not steps.columns[STEP_MS].count.any():
        return Anatomy(run=run)
    seats = seats_of(server.database, found, chosen, len(steps.lanes))
    step_ms = means(steps.columns[STEP_MS])
    # Ranks finish a step together, so the late one is the one that waits least.
    busy_ms = step_ms - np.nan_to_num(means(steps.columns[column_of(phases.WAIT)]))
    late, replica_bars = lateness(steps, busy_ms, step_ms, seats, order), []
    if replicas := read("replicas", [column_of(phases.FORWARD)], POINTS):
        forward_ms = means(replicas.columns[column_of(phases.FORWARD)])
        late = late or lateness(replicas, forward_ms, forward_ms, seats, order)
        by_replica = mean_by_lane(forward_ms[_after_warm_up(replicas)])
        replica_bars = [
            Bar(lane=replicas.lanes[at], phases={phases.FORWARD: by_replica[at]})
            for at in lane_order(replicas.lanes)[: 2 * MAX_BARS]
            if np.isfinite(by_replica[at])
        ]
    whole, groups, bars = _bars(steps, seats)
    return Anatomy(
        run=run, whole=whole, groups=groups, bars=bars, replicas=replica_bars, lateness=late
    )


def seats_of(database: Database, run: Run, attempt: Attempt | None, lanes: int) -> dict[int, Seat]:
    edition = (run.state, run.heard_at // refresh_s_for(lanes, SEATS_REFRESH_S), lanes)
    return _seats(database, attempt and replace(attempt, steps=0), edition)


@functools.lru_cache(maxsize=32)
def _seats(database: Database, attempt: Attempt | None, edition: object) -> dict[int, Seat]:
    """They are costly to load and seldom change, so they are kept until ``edition`` does."""
    with database.read() as connection:
        snapshot = load_snapshot(connection, attempt, [])
    places = snapshot.places
    return {rank.rank: Seat(places[rank.rank], rank.host) for rank in snapshot.ranks}


def _after_warm_up(reading: Reading) -> slice:
    from_start = reading.steps is not None and reading.steps[0] <= 1
    return slice(int(from_start and len(reading.times) >= _MIN_BUCKETS_TO_SKIP_WARM_UP), None)


def _bars(steps: Reading, seats: dict[int, Seat]) -> tuple[MeanStep | None, list[Bar], list[Bar]]:
    """Of all ranks, of each role and stage where ranks are many, and of single ranks."""
    rows = _after_warm_up(steps)
    counts = steps.columns[STEP_MS].count[rows].sum(axis=0)
    lanes = [at for at in lane_order(steps.lanes) if counts[at]]
    if not lanes:
        return None, [], []
    # Divided by all steps, so that a phase which only some steps have still adds up.
    per_step = {
        name: buckets.total[rows].sum(axis=0)[lanes] / counts[lanes]
        for name, buckets in steps.columns.items()
        if buckets.count[rows].any()
    }
    parts = {p: per_step[column_of(p)] for p in PHASES if column_of(p) in per_step}
    parts[phases.OTHER] = np.maximum(per_step[STEP_MS] - sum(parts.values()), 0)
    whole = MeanStep(
        ranks=len(lanes),
        step_ms=per_step[STEP_MS].mean(),
        phases={phase: ms.mean() for phase, ms in parts.items()},
    )

    def bar(name: str, own: list[int]) -> Bar:
        return Bar(lane=name, phases={phase: ms[own].mean() for phase, ms in parts.items()})

    names = [steps.lanes[at] for at in lanes]
    if len(lanes) <= MAX_BARS:
        return whole, [], [bar(name, [at]) for at, name in enumerate(names)]
    busy_ms, peers = per_step[STEP_MS] - parts.get(phases.WAIT, 0), peer_groups(seats, names)
    heaviest = sorted(peers, key=lambda name: -busy_ms[peers[name]].mean())[:MAX_BARS]
    groups = [bar(name, own) for name, own in peers.items() if name in heaviest and len(peers) > 1]
    for own in peers.values():
        busy_ms[own] -= np.median(busy_ms[own])
    with_peers = [at for own in peers.values() if len(own) > 1 for at in own]
    busiest = sorted(with_peers, key=lambda at: -busy_ms[at])[: 1 if groups else BUSIEST_BARS]
    return whole, groups, [bar(names[at], [at]) for at in busiest]
