"""An ordinary DDP job, healthy until the scenario that is named on its command line sets in."""

import os
import sys
import threading
import time
from typing import Any

from stallwatch_server.demo.simulated_gpus import SimulatedGpus

# The agent looks for GPUs as soon as torch is imported.
simulation = SimulatedGpus.offer()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, Dataset  # noqa: E402

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FORWARD_S, BACKWARD_S, SLOW_READ_S = 0.03, 0.06, 0.05
HEALTHY_STEPS = int(float(os.environ["_STALLWATCH_DEMO_HEALTHY_S"]) / (FORWARD_S + BACKWARD_S))
FAULTY_STEPS = 3000
BATCH_SIZE, FEATURES, CLASSES = 64, 64, 10
statistics_lock = threading.Lock()


class Pace(torch.autograd.Function):
    """Takes as long as a large model would, and spares the machine's fans."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        time.sleep(FORWARD_S)
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        time.sleep(BACKWARD_S)
        return gradients[0]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))

    def forward(self, inputs: torch.Tensor) -> Any:
        return Pace.apply(self.layers(inputs))


class Batches(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, scenario: str) -> None:
        self.scenario = scenario

    def __len__(self) -> int:
        return HEALTHY_STEPS + (0 if self.scenario == "healthy" else FAULTY_STEPS)

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.randn(BATCH_SIZE, FEATURES)
        labels = inputs[:, :CLASSES].argmax(1)
        if fault_at(step, self.scenario) == "straggler":
            time.sleep(SLOW_READ_S)  # the bug: this rank's shard is on a slow disk
        if fault_at(step, self.scenario) == "crash":
            labels[0] = CLASSES  # the bug: one file counts its classes from 1
        return inputs, labels


def fault_at(step: int, scenario: str) -> str | None:
    return scenario if RANK == 1 and step >= HEALTHY_STEPS else None


def record_gradient(gradient: torch.Tensor) -> None:
    with statistics_lock:
        gradient.norm()


def main(scenario: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", RANK) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    pids: list[Any] = [None] * WORLD_SIZE
    dist.all_gather_object(pids, os.getpid())
    simulation.begin(pids, scenario, on_gpus)

    model = nn.parallel.DistributedDataParallel(Classifier().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kept: list[torch.Tensor] = []
    for step, (inputs, labels) in enumerate(DataLoader(Batches(scenario), batch_size=None)):
        if fault_at(step, scenario) == "hang":
            statistics_lock.acquire()  # the bug: never released
        if fault_at(step, scenario) == "imbalance" and on_gpus and not kept:
            free_bytes, _ = torch.cuda.mem_get_info()  # the bug: only this rank keeps a cache
            kept.append(torch.empty(free_bytes // 2, dtype=torch.uint8, device=device))
        logits = model(inputs.to(device))
        logits.register_hook(record_gradient)
        loss = nn.functional.cross_entropy(logits, labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        simulation.note_step(faulty=step >= HEALTHY_STEPS)
    dist.destroy_process_group()


if __name__ == "__main__":
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    main({"restart": "hang" if is_first_attempt else "healthy"}.get(sys.argv[1], sys.argv[1]))
