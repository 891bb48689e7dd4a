"""Tensor and pipeline parallelism under NCCL, where only the GPU waits and the host runs ahead."""

import pytest

from support.basics import ROOT
from support.jobs import torchrun


def fastest(rows, column, rank):
    """A busy machine only adds time."""
    return min(row[column] for row in rows if row["rank"] == rank)


@pytest.mark.gpus(2)
def test_the_gpu_waits_for_tensor_parallel_peers_and_in_bubbles(train, job, server):
    train(
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        from torch.distributed.tensor import parallel
        from gpu.device import *

        model, optimizer, batch = prepare(RANK, forward_ms=100 * RANK, backward_ms=100 * RANK)
        dist.init_process_group("nccl")
        plan = {"encode": parallel.ColwiseParallel(), "decode": parallel.RowwiseParallel()}
        split = parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)
        model = nn.Sequential(nn.Linear(FEATURES, FEATURES).cuda(), split, nn.ReLU())
        for _ in range(10):
            step(model, optimizer, batch)

        class Stage(PipelineStage):
            def _warmup_backward_result(self, received_result=None):
                super()._warmup_backward_result(received_result)
                return torch.ones(1)  # the stand-in cannot count the votes for static shapes

        model = nn.Sequential(Model(20 + 20 * RANK, 40), nn.Linear(1, FEATURES)).cuda()
        example = batch[:1].clone().requires_grad_()
        stage = Stage(model, RANK, 2, batch.device, input_args=example, output_args=example)
        schedule = Schedule1F1B(stage, 4, loss_fn=lambda output, target: output.sum())
        for _ in range(10):
            schedule.step(*[batch.requires_grad_()][RANK:], target=batch)
            optimizer.step()
        torch.cuda.synchronize()
        dist.destroy_process_group()
        """,
        *torchrun(2),
    )
    rows = server.steps(job.name)
    tensor, pipeline = ([r for r in rows if first < r["step"] <= first + 8] for first in (2, 12))
    assert {row["device_clock"] for row in tensor + pipeline} == {1}
    for phase in ("forward_ms", "backward_ms"):
        assert fastest(tensor, phase, rank=0) < 50 < 90 < fastest(tensor, phase, rank=1)
    assert max(row["tensor_wait_ms"] for row in tensor if row["rank"] == 0) > 150

    assert {(row["micro_batches"], row["tensor_wait_ms"]) for row in pipeline} == {(4, None)}
    for rank, forward_ms in enumerate((80, 160)):
        assert fastest(pipeline, "forward_ms", rank) == pytest.approx(forward_ms, rel=0.3)
        assert fastest(pipeline, "backward_ms", rank) == pytest.approx(160, rel=0.3)
    assert max(row["stage_wait_ms"] for row in pipeline if row["rank"] == 0) > 110


@pytest.mark.gpus(4)
def test_megatron_is_timed_and_its_stuck_rank_is_placed(job, server):
    job.write(f"""
        import runpy
        from megatron.core.transformer.mlp import MLP
        from gpu.device import *
        from gpu.device import _Spin

        calls, forward = iter(range(1000)), MLP.forward

        def slower(self, hidden, *args, **kwargs):
            if (RANK, next(calls)) == (3, 4 * 12):
                time.sleep(1000)  # <- here
            return forward(self, _Spin.apply(hidden, 10, 20 + 30 * (RANK == 1)), *args, **kwargs)

        MLP.forward = slower
        runpy.run_path("{ROOT / "examples" / "with_megatron.py"}")
    """)
    # Megatron compiles small functions with Triton, which the stand-in lacks.
    job.start(*torchrun(4), TORCHDYNAMO_DISABLE=1, HF_HUB_OFFLINE=1, WANDB_MODE="disabled")

    [hang] = job.until(lambda: [f for f in server.alarms(job.name) if f["kind"] == "hang"])
    assert (hang["cause"], [s["rank"] for s in hang["suspects"]]) == ("stuck_rank", [3])
    assert hang["title"].endswith("at step 13 (stage 1, tensor rank 1)")
    assert hang["location"]["line"] == job.marked_line

    rows = server.steps(job.name)
    assert {row["micro_batches"] for row in rows} == {4}
    rows = [row for row in rows if row["step"] > 2]
    assert {row["device_clock"] for row in rows} == {1}
    for rank, backward_ms in enumerate((80, 200, 80, 80)):
        assert fastest(rows, "forward_ms", rank) > 0.7 * 40
        assert fastest(rows, "backward_ms", rank) > 0.7 * backward_ms
    assert fastest(rows, "backward_ms", 0) < fastest(rows, "backward_ms", 1) - 40
    for row in rows:
        assert min(row["stage_wait_ms"], row["tensor_wait_ms"]) > 0
        assert row["stage_wait_ms"] + row["tensor_wait_ms"] == pytest.approx(row["wait_ms"], abs=50)


DEEP_JOB = """
    import itertools, threading
    from gpu.device import *

    class Layer(nn.Module):
        def forward(self, x):
            if RANK == 1 and self is model[-5] and number % 7 and Path("stick").exists():
                threading.Event().wait()  # <- here
            spin(0.2 + 0.6 * RANK)
            dist.all_reduce(x.detach())
            return x + 1

    model, optimizer, batch = prepare(RANK)
    model = nn.Sequential(model, *(Layer() for _ in range(40)))
    dist.init_process_group("nccl")
    for number in itertools.count(1):
        step(model, optimizer, batch).item()
"""


@pytest.mark.gpus(2)
def test_a_deep_models_short_steps_are_sampled_and_still_show_who_is_slow_or_stuck(job, server):
    job.write(DEEP_JOB).start(*torchrun(2), flags=["--stall-after", "4"])

    def suspects(kind):
        found = job.until(lambda: [f for f in server.alarms(job.name) if f["kind"] == kind])[0]
        return [suspect["rank"] for suspect in found["suspects"]], found["location"]

    assert suspects("straggler")[0] == [1]
    rows = server.steps(job.name)
    unsplit = [row for row in rows if row["unsplit_ms"] is not None]
    assert {row["rank"] for row in unsplit} == {0, 1}
    assert all(row["step"] % 7 and row["wait_ms"] is None for row in unsplit)
    for row in unsplit:
        parts_ms = row["unsplit_ms"] + row["optimizer_ms"] + row["other_ms"]
        assert parts_ms == pytest.approx(row["step_ms"], abs=0.01)
    (job.folder / "stick").touch()
    ranks, location = suspects("hang")
    assert (ranks, location["line"]) == ([1], job.marked_line)
