"""The rules' windows suit steps from a millisecond to five minutes."""

import numpy as np
import pytest
from benchmarks.detection.simulation import Fault

from diagnosis.scenes import Scene, between

LONG_S = (2, 5, 47, 300)


def opened(scene, every_s):
    return [(now, c.finding) for now, c in scene.changes(every_s=every_s) if c.alert == "opened"]


@pytest.mark.parametrize("compute_s", LONG_S)
@pytest.mark.parametrize("after_steps", [0, 10])
def test_a_straggler_is_named_within_twenty_seconds_or_five_steps(compute_s, after_steps):
    fault = Fault("compute", 0.25, (1,), from_s=after_steps * compute_s * 1.5)
    scene = Scene(fault, compute_ms=1000 * compute_s, seconds=50 * compute_s)
    [(now, finding)] = opened(scene, every_s=compute_s / 4)
    assert (finding.kind, [suspect.rank for suspect in finding.suspects]) == ("straggler", [1])
    first = max(np.searchsorted(scene.times, fault.from_s), 0 if compute_s > 4 else 2)
    assert now <= max(scene.times[first] + 20, scene.times[first + 5])
    assert [finding.state for finding in scene.findings(every_s=compute_s)] == ["open"]


@pytest.mark.parametrize("compute_s", [0.1, *LONG_S[:3]])
@pytest.mark.parametrize("after_steps", [0, 10])
def test_a_throttled_straggler_is_one_alert_however_long_its_steps(compute_s, after_steps):
    from_s, seconds = after_steps * compute_s * 1.5, int(50 * max(compute_s, 2))
    scene = Scene(Fault("compute", 0.4, (1,), from_s), compute_ms=1000 * compute_s, seconds=seconds)
    scene.gpus(throttle_reasons=[4, between(from_s, seconds + 1, 0x40), 4, 4])
    every_s = max(compute_s / 4, 1)
    assert len(opened(scene, every_s)) == 1
    assert scene.summary("gpu", every_s=every_s) == ["straggler/throttled 1"]


def test_a_straggler_among_many_ranks_with_millisecond_steps():
    scene = Scene(Fault("host", 3, (7,)), workers=32, compute_ms=1, seconds=20)
    assert scene.summary("rank") == ["straggler/host 7"]


@pytest.mark.parametrize("compute_s", LONG_S)
def test_two_slow_steps_make_no_straggler(compute_s):
    fault = Fault("compute", 0.6, (1,), 20 * compute_s, 23 * compute_s)
    assert not opened(Scene(fault, compute_ms=1000 * compute_s, seconds=60 * compute_s), compute_s)


@pytest.mark.parametrize("compute_s", LONG_S[1:])
def test_a_large_slowdown_takes_a_few_steps_to_show(compute_s):
    fault = Fault("compute", 1.0, from_s=15 * compute_s)
    scene = Scene(fault, compute_ms=1000 * compute_s, seconds=50 * compute_s)
    [(now, finding)] = opened(scene, every_s=compute_s / 2)
    assert finding.kind == "slowdown"
    assert now <= scene.times[np.searchsorted(scene.times, fault.from_s) + 7]


def test_gpus_that_take_turns_within_a_long_step_are_not_idle_or_uneven():
    scene = Scene(workers=1, compute_ms=90_000, seconds=1500)
    period_s = float(np.median(np.diff(scene.times)))
    turns = [
        lambda s, gpu=gpu: np.where((s / period_s * 2).astype(int) % 2 == gpu, 99, 0)
        for gpu in (0, 1)
    ]
    scene.gpus([{100: 9e3}, {100: 9e3}], utilization_percent=turns)
    assert scene.findings(every_s=7) == []


@pytest.mark.parametrize(("leak_mib_per_s", "expected"), [(0, []), (1, ["memory/leak 0"])])
def test_memory_that_fills_through_each_long_step_is_no_leak(leak_mib_per_s, expected):
    scene = Scene(workers=1, compute_ms=90_000, seconds=5000)

    def used(second):
        return 6000 + 60 * (second % 100) + leak_mib_per_s * second

    scene.gpus(memory_used_mib=used).series("gpu_process", ["GPU-0/100"], memory_mib=used)
    assert scene.summary("gpu", every_s=13) == expected


@pytest.mark.parametrize(("every_s", "expected"), [(200, ["memory/near_limit 0"]), (900, [])])
def test_the_allocator_must_retry_in_most_long_steps(every_s, expected):
    scene = Scene(workers=1, compute_ms=180_000, seconds=5000).gpus()
    scene.series("allocator", ["0/0"], retries_total=lambda second: second // every_s)
    assert scene.summary("gpu", every_s=50) == expected
