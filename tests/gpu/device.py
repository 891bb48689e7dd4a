"""Pieces for the GPU tests' scripts. A spinning kernel stands in for work, so timings are known."""

import ctypes
import functools
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.environ.get("RANK", "0"))
FEATURES = 8
WARM_UP_STEPS = 11  # DDP needs as many before a capture


def report(**values):
    if RANK == 0:
        Path("report.json").write_text(json.dumps(values))


def synchronised_ms(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1000


def fastest_ms(work, tries=10):
    """A single timing may include a moment in which the host ran something else."""
    return min(synchronised_ms(work) for _ in range(tries))


@functools.cache
def _cycles_per_ms():
    cycles = 200_000_000
    # The first spins raise the clock from idle.
    return cycles / fastest_ms(lambda: torch.cuda._sleep(cycles), tries=4)


def spin(ms):
    """Keeps the current stream busy, and returns at once. Only the first call waits."""
    torch.cuda._sleep(int(ms * _cycles_per_ms()))


class _Spin(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_ms, backward_ms):
        context.backward_ms = backward_ms
        spin(forward_ms)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        spin(context.backward_ms)
        return gradient, None, None


class Model(nn.Module):
    def __init__(self, forward_ms=0, backward_ms=0):
        super().__init__()
        self.forward_ms, self.backward_ms = forward_ms, backward_ms
        self.encode, self.decode = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, 1)

    def forward(self, x):
        return self.decode(_Spin.apply(self.encode(x), self.forward_ms, self.backward_ms))


def prepare(ordinal=0, batch_size=4, **delays):
    """A model, its optimizer and a batch, on the GPU that becomes this thread's own."""
    torch.cuda.set_device(ordinal)
    torch.manual_seed(0)
    spin(0)
    model = Model(**delays).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return model, optimizer, torch.randn(batch_size, FEATURES).cuda()


def join(**options):
    """As ``prepare``, for a rank under DDP."""
    model, optimizer, batch = prepare(RANK, forward_ms=5, backward_ms=5)
    dist.init_process_group("nccl", **options)
    return nn.parallel.DistributedDataParallel(model, device_ids=[RANK]), optimizer, batch


def capture(training):
    """A whole step as one CUDA graph, after the warm-up that capturing needs."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            step(*training)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(*training)
    return graph


def wait_for_gpu_with_the_gil():
    """As a native extension does that never lets go of it."""
    ctypes.PyDLL(None).cudaDeviceSynchronize()


def write_checkpoint(seconds):
    with open("checkpoint", "wb") as file:
        for _ in range(10 * seconds):
            file.write(bytes(100_000))
            time.sleep(0.1)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    return loss.detach()


def contexts():
    """The GPUs on which this process has a CUDA context. Asking opens none."""
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
