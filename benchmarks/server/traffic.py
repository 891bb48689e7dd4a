"""What a rank of a large job sends: the real agent's tables and reports, with made-up numbers."""

from __future__ import annotations

import random

from stallwatch._core import wire
from stallwatch._core.columns import SeriesKind
from stallwatch._core.phases import Phase

STEPS_PER_S = 10
GPUS_PER_HOST = 8
STUCK_AT = wire.Frame("/srv/lm/hooks.py", 41, "record_norm", source="with statistics_lock:")
_LOOP = wire.Frame("/srv/lm/train.py", 88, "main", source="loss.backward()")
_TORCH = [wire.Frame("/env/site-packages/torch/_tensor.py", n, "call", "torch") for n in range(20)]
_PHASE_MS = {"data": 2.0, "forward": 28.0, "backward": 55.0, "wait": 8.0, "optimizer": 6.0}
_STEADY_STEP = {"micro_batches": 1, "batch_size": 32, "input_elements": 65536, "device_clock": 1}
_MOVING_GPU = {"utilization_percent": 96, "power_w": 620, "temperature_c": 64, "sm_clock_mhz": 1950}
_STEADY_GPU = {
    "power_limit_w": 700,
    "sm_clock_max_mhz": 1980,
    "throttle_reasons": 0,
    "ecc_uncorrected_total": 0,
}
_HOST = {"cpu_percent": 40, "ram_used_mib": 4e5, "shm_used_mib": 900, "disk_read_mib_per_s": 80}
_VARIANTS = 64  # of noisy rows; drawing each number anew would take more CPU than the server does

Columns = dict[str, list[float | None]]


def step_columns(noise: random.Random, rows: int) -> Columns:
    phases = {
        f"{phase}_ms": [ms * noise.uniform(0.98, 1.02) for _ in range(rows)]
        for phase, ms in {**_PHASE_MS, "other": 1.0}.items()
    }
    return {
        "step_ms": [sum(row) for row in zip(*phases.values(), strict=True)],
        **{name: list(values) for name, values in phases.items()},
        "gc_ms": [noise.random() * (noise.random() < 0.2) for _ in range(rows)],
        **{name: [float(value)] * rows for name, value in _STEADY_STEP.items()},
    }


def _reading(noise: random.Random, moving: dict[str, float], steady: dict[str, float]) -> Columns:
    values = {name: value * noise.uniform(0.99, 1.01) for name, value in moving.items()}
    return {name: [float(value)] for name, value in {**values, **steady}.items()}


def _second(noise: random.Random) -> dict[str, Columns]:
    held = {"allocated_mib": 4e4, "reserved_mib": 5e4, "peak_mib": 4.8e4}
    return {
        "steps": step_columns(noise, STEPS_PER_S),
        "logged": {"loss": [noise.uniform(2, 3) for _ in range(STEPS_PER_S)]},
        "gpu": _reading(noise, {"memory_used_mib": 52_000, **_MOVING_GPU}, {**_STEADY_GPU}),
        "gpu_process": _reading(noise, {"memory_mib": 51_000}, {}),
        "allocator": _reading(noise, held, {"retries_total": 0}),
        "process": _reading(noise, {"cpu_percent": 100, "rss_mib": 9000}, {}),
        "host": _reading(noise, _HOST, {"ram_limit_mib": 2e6, "shm_total_mib": 1e6}),
    }


_SECONDS = [_second(random.Random(seed)) for seed in range(_VARIANTS)]


class Rank:
    def __init__(self, run_id: str, number: int, world_size: int) -> None:
        self.number, self.step, self.seq = number, 0, 0
        self.host, self.pid = f"node-{number // GPUS_PER_HOST}", 1000 + number
        self.uuid = f"GPU-{number:08x}-aaaa-bbbb-cccc-dddddddddddd"
        self._rank = number % world_size  # ``number`` places it on a host and a GPU
        self._identity = wire.Identity(run_id, run_id, rank=self._rank, world_size=world_size)
        self._noise = random.Random(number)

    def hello(self, at_s: float = 0.0) -> wire.Hello:
        who = self._identity
        process_id = f"{who.run_id}-{self.number}"
        return wire.Hello(wire.PROTOCOL, process_id, "rank", who, self.host, self.pid, at_s)

    def training(self, at_s: float) -> wire.Batch:
        """A second of it."""
        steps = list(range(self.step + 1, self.step + STEPS_PER_S + 1))
        times_s = [max(at_s - (steps[-1] - step) / STEPS_PER_S, 0) for step in steps]
        self.step = steps[-1]
        batch, second = self._batch(at_s, self._status("forward", 0.01)), self._pick()
        for kind in ("steps", "logged") if self._rank == 0 else ("steps",):
            batch.tables.append(wire.Table(kind, str(self._rank), times_s, second[kind], steps))
        return batch

    def hanging(self, at_s: float, for_s: float, is_culprit: bool) -> wire.Batch:
        """The agent takes the stacks after two seconds, and the collectives just after."""
        batch = self._batch(at_s, self._status("backward" if is_culprit else "wait", for_s))
        if 2 <= for_s < 4:
            batch.stall = self.stall(is_culprit)
        return batch

    def stall(self, is_culprit: bool) -> wire.Stall:
        frames = [_LOOP, *_TORCH, *([STUCK_AT] if is_culprit else [])]
        calls = [wire.Collective(n, "all_reduce", 6_553_600, True) for n in range(900, 948)]
        if not is_culprit:
            calls = [*calls[1:], wire.Collective(948, "all_reduce", 6_553_600, call_site=_LOOP)]
        threads = [wire.Thread("MainThread", frames, "training")]
        return wire.Stall(self.step, 6 * self.step, threads, [wire.Group("0", None, "nccl", calls)])

    def _pick(self) -> dict[str, Columns]:
        return self._noise.choice(_SECONDS)

    def _batch(self, at_s: float, status: wire.Status) -> wire.Batch:
        self.seq += 1
        lanes: dict[SeriesKind, str] = {
            "gpu": self.uuid,
            "gpu_process": f"{self.uuid}/{self.pid}",
            "allocator": f"{self._rank}/0",
            "process": str(self._rank),
            **({} if self._rank % GPUS_PER_HOST else {"host": self.host}),
        }
        second = self._pick()
        tables = [wire.Table(kind, lane, [at_s], second[kind]) for kind, lane in lanes.items()]
        batch = wire.Batch(at_s, self.seq, tables, status=status)
        if self.seq == 1:
            index = self.number % GPUS_PER_HOST
            batch.identity, batch.facts = self._identity, self._facts()
            batch.gpus = [wire.Gpu(self.uuid, index, "NVIDIA H100", 81_559, {self.pid: 51_000})]
        return batch

    def _facts(self) -> wire.Facts:
        return wire.Facts(
            ["python", "train.py", *(f"--option-{n}=value" for n in range(12))],
            "/srv/lm",
            versions={"python": "3.12.3", "torch": "2.9.0", "cuda": "12.8", "nccl": "2.27.5"},
            variables={f"NCCL_OPTION_{n}": "1" for n in range(8)},
            gpu_uuids=[self.uuid],
            model_signature="0123456789ab",
            shm_total_mib=1e6,
        )

    def _status(self, phase: Phase, for_s: float) -> wire.Status:
        slowest_s = {"step": 0.11, "other": 0.002, **{p: ms / 900 for p, ms in _PHASE_MS.items()}}
        status = wire.Status(self.step, phase, 6 * self.step, for_s, for_s, for_s, None, slowest_s)
        status.batches = status.forwards = status.backwards = self.step
        status.group_timeout_s = 600.0
        return status
