"""Counts the stand-in's CUDA calls in each step of a model with a collective in every layer."""

from __future__ import annotations

import ctypes
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, WARM_UP_STEPS = 110, 40


class Layer(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x.detach())
        return x + 1


def main(layers: int, report: str) -> None:
    count = ctypes.CDLL(None).stand_in_count
    torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    model = nn.Sequential(nn.Linear(8, 8), *(Layer() for _ in range(layers))).cuda()
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 8).cuda()
    counts = []
    for _ in range(STEPS):
        before = count(0), count(1)
        model(batch).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
        counts.append((count(0) - before[0], count(1) - before[1]))
    with open(report, "w") as file:
        json.dump(counts[WARM_UP_STEPS:], file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
