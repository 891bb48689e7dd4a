"""The rules see a huge job's faults, whichever of its hosts have reported last."""

import pytest

from stallwatch._core import pacing, wire
from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.rules.imbalance import uneven_utilization
from stallwatch_server.diagnosis.rules.speed import straggler
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.gpus import use
from stallwatch_server.store.records import gpus, runs
from stallwatch_server.store.records.snapshots import load_snapshot
from support.storage import delivery

WORLD_SIZE, RANKS, RANKS_PER_HOST, SLOW = 16_384, 32, 8, 13
INTERVAL_S, STEPS_PER_S, LAG_S = pacing.longest_interval_s(WORLD_SIZE), 5, 3
BEGAN_AT = 1_000_000


def batch_of(rank, second):
    since = max(second - INTERVAL_S, 0)
    steps = list(range(since * STEPS_PER_S + 1, second * STEPS_PER_S + 1))
    forward_ms, percent = (190.0, 30.0) if rank == SLOW else (90.0, 95.0)
    phases = {"step_ms": 200, "forward_ms": forward_ms, "wait_ms": 195 - forward_ms}
    columns = {name: [ms] * len(steps) for name, ms in (phases | {"device_clock": 1}).items()}
    read_at = [at for at in range(since, second) if not at % pacing.WIDE_READING_S]
    uuid = f"GPU-{rank}"
    tables = [wire.Table("steps", str(rank), [n / STEPS_PER_S for n in steps], columns, steps)]
    if read_at:
        tables += [
            wire.Table("gpu", uuid, read_at, {"utilization_percent": [percent] * len(read_at)})
        ]
    return wire.Batch(
        second,
        second,
        tables,
        status=wire.Status(steps[-1], interval_s=INTERVAL_S),
        facts=wire.Facts(gpu_uuids=[uuid]),
        gpus=[wire.Gpu(uuid, rank % RANKS_PER_HOST, "H100", 80_000)],
    )


def moments(store):
    """Each second of two rounds of reports, as late as a busy server comes to it."""
    keys = [store.join(rank=rank, world_size=WORLD_SIZE, at=BEGAN_AT) for rank in range(RANKS)]
    for second in range(1, 64 + 2 * INTERVAL_S):
        for rank, key in enumerate(keys):
            if second % INTERVAL_S == 2 * (rank // RANKS_PER_HOST):
                sent = delivery(key, batch_of(rank, second), BEGAN_AT + second)
                store.writer.store(sent).result()
        if second >= 64:
            yield BEGAN_AT + second + LAG_S


@pytest.mark.parametrize("rule", [straggler.RULE, uneven_utilization.RULE], ids=lambda r: r.name)
def test_a_rule_names_the_rank_at_any_moment(store, rule):
    def blamed(connection, now):
        [attempt] = runs.attempts_of(connection, store.run().key)
        verdict = rule.judge(load_snapshot(connection, attempt, []), now, Thresholds())
        return [s.rank for f in verdict or () if isinstance(f, Finding) for s in f.suspects]

    assert [store.read(blamed, now) for now in moments(store)] == [[SLOW]] * 2 * INTERVAL_S


def test_the_gpus_page_has_every_reading_at_any_moment(store):
    def count(connection, now):
        return len(
            use.current(list(gpus.live_gpus(connection, None, ["utilization_percent"])), now)
        )

    assert {store.read(count, now) for now in moments(store)} == {RANKS}
