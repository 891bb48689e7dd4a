import numpy as np

from diagnosis.scenes import Scene, between, table

ALL_FOUR = [f"GPU-{n}" for n in range(4)]


def check(build, expected, key="gpu"):
    assert build().summary(key) == [f"imbalance/{one}" for one in expected]


def replicated(*mib, **readings):
    return Scene(data_parallel=True).gpus([{100: one} for one in mib], **readings)


def using(replicas, seconds=60):
    scene = Scene(data_parallel=True, seconds=seconds)
    scene.steps["replicas_used"][:] = replicas(np.arange(len(scene.times)))
    return scene


def alone(*others, asked=ALL_FOUR, **readings):
    return Scene(workers=1).facts(asked_gpu_uuids=asked).gpus([{100: 9e3}, *others], **readings)


def pair(first, second, *others, **readings):
    return Scene(workers=2).gpus([first, second, *others], **readings)


def stages(scene):
    return scene.facts(0, model_signature="a").facts(1, model_signature="b")


def cached(in_use, rates):
    totals = [lambda second, rate=rate: rate * second for rate in rates]
    readings = {"reserved_mib": [8.5e3, 17.5e3], "allocated_mib_total": totals}
    scene = pair({100: 9e3}, {101: 18e3})
    return scene.series("allocator", ["0/0", "1/1"], allocated_mib=in_use, **readings)


def in_container(scene):
    return scene.facts(0, gpu_uuids=["GPU-0"]).facts(1, gpu_uuids=["GPU-1"])


@table(
    small_batch=(lambda: using(lambda step: 2), ["idle_replica 2 3"]),
    its_gpus_are_no_second_finding=(
        lambda: using(lambda step: 3).gpus([{100: 9e3}] * 4, utilization_percent=[95, 95, 95, 0]),
        ["idle_replica 3"],
    ),
    short_last_batch=(lambda: using(lambda step: np.where(step % 10, 4, 2)), []),
    recovery=(lambda: using(between(0, 60, 3, 4), 70), ["idle_replica 3 resolved"]),
)
def test_idle_replica(build, expected):
    check(build, expected, "replica")


@table(
    only_the_first_works=(lambda: alone({}, {}, {}), ["idle_gpu 1 2 3"]),
    held_and_idle=(
        lambda: alone({100: 500}, asked=None, utilization_percent=[95, 0]),
        ["idle_gpu 1"],
    ),
    not_asked_for=(lambda: alone({}, {}, {}, asked=None), []),
    taken_by_somebody_else=(lambda: alone({7: 9e3}, utilization_percent=[95, 0]), []),
    utilization_unknown=(lambda: alone({}, utilization_percent=np.nan), []),
    all_idle=(lambda: pair({100: 9e3}, {101: 9e3}, utilization_percent=0), []),
)
def test_idle_gpu(build, expected):
    check(build, expected)


@table(
    context=(lambda: pair({100: 9e3, 101: 540}, {101: 9e3}), ["stray_context 0"]),
    loaded_checkpoint=(lambda: pair({100: 8e3, 101: 4e3}, {101: 8e3}), ["stray_context 0"]),
    peer_mapping=(lambda: pair({100: 9e3, 101: 0}, {101: 9e3, 100: 0}), []),
    stranger=(lambda: pair({100: 9e3, 7: 540}, {101: 9e3}), []),
    two_gpus_each=(lambda: pair({100: 9e3}, {101: 9e3}, {100: 8e3}, {101: 8e3}), []),
)
def test_stray_context(build, expected):
    check(build, expected)


@table(
    first_replica=(lambda: replicated(21e3, 7e3, 7e3, 7e3), ["memory 0"]),
    one_rank=(lambda: pair({100: 9e3}, {101: 18e3}), ["memory 1"]),
    in_a_container=(lambda: in_container(pair({50: 9e3}, {51: 18e3})), ["memory 1"]),
    split_by_hand=(lambda: alone({100: 18e3}, asked=None), ["memory 1 info"]),
    small_gap=(lambda: replicated(3e3, 1.5e3, 1.5e3, 1.5e3), []),
    brief=(lambda: replicated(21e3, 7e3, memory_used_mib=[between(30, 40, 21e3, 7e3), 7e3]), []),
    strangers_memory=(lambda: pair({100: 9e3, 7: 14e3}, {101: 9e3}, {8: 23e3}), []),
    pipeline_stages=(lambda: stages(pair({100: 9e3}, {101: 18e3})), []),
    cache_left_by_one_evaluation=(lambda: cached(in_use=[3e3, 3e3], rates=[2e4, 2e4]), []),
    tensors_that_stay=(lambda: cached(in_use=[3e3, 12e3], rates=[2e4, 2e4]), ["memory 1"]),
    cache_that_each_step_uses=(lambda: cached(in_use=[3e3, 3e3], rates=[2e4, 7e4]), ["memory 1"]),
)
def test_uneven_memory(build, expected):
    check(build, expected)


@table(
    first_replica_works_alone=(
        lambda: replicated(*[7e3] * 4, utilization_percent=[95, 30, 35, 30]),
        ["utilization 1 2 3"],
    ),
    one_rank=(lambda: Scene().gpus(utilization_percent=[95, 92, 40, 97]), ["utilization 2"]),
    close_enough=(lambda: Scene().gpus(utilization_percent=[95, 92, 75, 97]), []),
    brief=(lambda: Scene().gpus(utilization_percent=[95, 95, between(30, 45, 5, 95), 95]), []),
    strangers_load=(
        lambda: pair({100: 9e3, 7: 2e3}, {101: 9e3}, utilization_percent=[100, 40]),
        [],
    ),
    pipeline_stages=(lambda: stages(Scene(workers=2).gpus(utilization_percent=[95, 40])), []),
)
def test_uneven_utilization(build, expected):
    check(build, expected)


def test_data_parallel_is_advised_to_compute_the_loss_in_forward():
    (finding,) = replicated(21e3, 7e3, 7e3, 7e3).findings()
    assert finding.title == "GPU 0 holds 3.0 times as much memory as the job's other GPUs"
    assert "loss inside forward" in finding.advice
