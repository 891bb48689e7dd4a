"""Phases timed by CUDA events, against the same work timed with synchronisation."""

import pytest

from support.jobs import torchrun


def near(ms):
    return pytest.approx(ms, rel=0.15, abs=2)


def test_events_agree_with_synchronised_timings_while_the_host_runs_ahead(train, typical):
    told = train("""
        from gpu.device import *

        model, optimizer, batch = training = prepare(forward_ms=40, backward_ms=80)
        losses, forward, backward = [], [], []
        for _ in range(10):
            forward.append(synchronised_ms(lambda: losses.append(model(batch).sum())))
            backward.append(synchronised_ms(losses.pop().backward))
            optimizer.step()
        for _ in range(40):
            step(*training)
        torch.cuda.synchronize()
        report(forward_ms=min(forward), backward_ms=min(backward))
    """)
    assert typical("device_clock") == 1
    assert typical("forward_ms") == near(told["forward_ms"])
    assert typical("backward_ms") == near(told["backward_ms"])
    assert typical("step_ms") == near(told["forward_ms"] + told["backward_ms"])


def test_data_parallel_times_each_replica(train, typical, gpu_count):
    told = train("""
        from gpu.device import *

        model, optimizer, batch = prepare(batch_size=7, forward_ms=30)
        parallel = nn.DataParallel(model, device_ids=[0, min(1, torch.cuda.device_count() - 1)])
        for _ in range(40):
            step(parallel, optimizer, batch).item()
        report(spin_ms=fastest_ms(lambda: spin(30)))
    """)
    assert typical("replicas_used") == 2
    assert typical("scatter_ms") + typical("replicate_ms") + typical("gather_ms") > 0
    for replica, batch_size in enumerate((4, 3)):
        assert typical("batch_size", replica=replica) == batch_size
        assert typical("device", replica=replica) == min(replica, gpu_count - 1)
        assert typical("device_clock", replica=replica) == 1
        # On one GPU the replicas share a stream, so each may be timed with the other's work.
        shares = typical("forward_ms", replica=replica) / told["spin_ms"]
        assert 0.8 < shares < (1.3 if gpu_count > 1 else 2.5)


def test_under_nccl_the_fast_rank_waits_for_the_slow_one(train, job, server, typical, gpu_count):
    """With one GPU there is one rank, which waits for nobody."""
    ranks = min(gpu_count, 2)
    source = """
        import torch.distributed as dist
        from gpu.device import *

        model, optimizer, batch = prepare(RANK, forward_ms=10, backward_ms=20 + 40 * RANK)
        spin_ms = fastest_ms(lambda: spin(20))
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model, device_ids=[RANK])
        for _ in range(50):
            step(model, optimizer, batch)
        torch.cuda.synchronize()
        report(spin_ms=spin_ms)
        dist.destroy_process_group()
    """
    spin_ms = train(source, *torchrun(ranks))["spin_ms"]
    run = server.run(job.name)
    assert (run["world_size"], run["steps"]) == (ranks, 50)
    assert typical("device_clock") == 1
    assert typical("backward_ms") == near(spin_ms)
    assert typical("wait_ms", rank=ranks - 1) < 5
    if ranks == 2:
        assert typical("wait_ms") == pytest.approx(2 * spin_ms, rel=0.25)
        assert typical("backward_ms", rank=1) == near(3 * spin_ms)


def test_a_loader_costs_only_the_time_that_the_gpu_idles(train, typical):
    train("""
        import stallwatch
        from gpu.device import *

        training = prepare(forward_ms=150)
        for _ in range(20):
            with stallwatch.phase("data"):
                time.sleep(0.25)
            step(*training)
        torch.cuda.synchronize()
    """)
    assert typical("forward_ms") == near(150)
    assert 60 < typical("data_ms") < 180


@pytest.mark.gpus(2)
def test_a_model_split_over_two_gpus_is_timed_to_the_later_one(train, typical):
    train("""
        from gpu.device import *

        class Split(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = Model(40, 80).to(0), Model(120, 160).to(1)

            def forward(self, x):
                hidden = self.first(x).expand(-1, FEATURES).contiguous().to(1)
                with torch.cuda.device(1):
                    return self.second(hidden)

        _, _, batch = prepare()
        model = Split()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(20):
            step(model, optimizer, batch)
        for device in (0, 1):
            torch.cuda.synchronize(device)
    """)
    assert typical("forward_ms") == near(160)
    assert typical("backward_ms") == near(240)


def test_each_replay_of_a_captured_step_is_a_step_with_its_time(train, job, server, typical):
    train("""
        import contextlib, stallwatch
        from gpu.device import *

        training = prepare(forward_ms=20, backward_ms=30)
        with contextlib.suppress(RuntimeError):  # not on the default stream
            torch.cuda.CUDAGraph().capture_begin()
        graph = capture(training)
        for number in range(40):
            with stallwatch.phase("forward") if number < 5 else contextlib.nullcontext():
                graph.replay()
            if number >= 20:
                stallwatch.step()  # counts no step twice
        torch.cuda.synchronize()
    """)
    assert server.run(job.name)["steps"] == 11 + 40
    assert typical("device_clock") == 1
    assert typical("step_ms") == near(50)


def test_an_update_that_a_fused_optimizer_skips_shows_in_its_row(train, job, server):
    train("""
        import sys
        from gpu.device import *

        class Scaler(torch.amp.GradScaler):
            def _check_inf_per_device(self, optimizer):
                found = {batch.device: torch.full((), float(number in (3, 7)), device="cuda")}
                self._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = found
                return found

        model, _, batch = prepare(forward_ms=10)
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), Scaler()
        # The stand-in cannot add up the flags.
        sys.modules["torch.amp.grad_scaler"].sum = lambda flags: flags[0]
        for number in range(1, 11):
            scaler.scale(model(batch).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.cuda.synchronize()
    """)
    assert [row["step"] for row in server.steps(job.name) if row["skipped_steps"]] == [3, 7]


@pytest.mark.gpus(2)
@pytest.mark.parametrize("offload", [False, True], ids=["on the GPU", "offloaded"])
def test_under_fsdp_only_waiting_for_a_peer_is_waiting(train, typical, offload):
    told = train(
        f"""
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
        from stallwatch._probes.device_clock import device_clock
        from gpu.device import *

        _, _, batch = prepare(RANK)
        dist.init_process_group("nccl")
        layers = [nn.Linear(FEATURES, FEATURES) for _ in range(4)]
        model = nn.Sequential(Model(100 + 200 * RANK), nn.Linear(1, FEATURES), *layers)
        for unit in (*model, model):
            fully_shard(unit, offload_policy=CPUOffloadPolicy() if {offload} else OffloadPolicy())
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        # As slow as the copies of a large layer.
        copy_out = torch.ops.fsdp.split_with_sizes_copy
        torch.ops.fsdp.split_with_sizes_copy = lambda *a, **k: (spin(10), copy_out(*a, **k))
        for _ in range(19):
            step(model, optimizer, batch.cpu())
        marks, stamp = [], device_clock.stamp
        device_clock.stamp = lambda *where: marks.append(where) or stamp(*where)
        step(model, optimizer, batch)
        torch.cuda.synchronize()
        report(marks_per_layer=len(marks) / len(model))
        dist.destroy_process_group()
        """,
        *torchrun(2),
    )
    assert typical("device_clock") == 1
    assert typical("wait_ms", rank=0) - typical("wait_ms", rank=1) == pytest.approx(200, rel=0.3)
    assert typical("wait_ms", rank=1) < 100  # its copies take longer than that
    assert typical("forward_ms", rank=1) > 300 + 45
    assert told["marks_per_layer"] < 8
