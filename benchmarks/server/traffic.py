"""What a rank of a large job sends: the real agent's tables and reports, with made-up numbers."""

from __future__ import annotations

import functools
import random
import struct
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch._core import bundles, pacing, wire
from stallwatch._core.columns import SeriesKind
from stallwatch._core.phases import Phase

STEPS_PER_S = 10
GPUS_PER_HOST, LOADER_WORKERS = 8, 4
STUCK_AT = wire.Frame("/srv/lm/hooks.py", 41, "record_norm", source="with statistics_lock:")
_LOOP = wire.Frame("/srv/lm/train.py", 88, "main", source="loss.backward()")
_TORCH = [wire.Frame("/env/site-packages/torch/_tensor.py", n, "call", "torch") for n in range(20)]
_IDLE = [wire.Frame("/usr/lib/python3.12/threading.py", n, "wait", "python") for n in range(5)]
_OTHER_THREADS = [wire.Thread(name, _IDLE) for name in ("pin_memory", "QueueFeederThread")]
_PHASE_SHARES = {"data": 2, "forward": 28, "backward": 55, "wait": 8, "optimizer": 6, "other": 1}
_STEADY_STEP = {"micro_batches": 1, "batch_size": 32, "input_elements": 65536, "device_clock": 1}
# Those that vary, and those that do not.
_READINGS: dict[SeriesKind, tuple[dict[str, float], dict[str, float]]] = {
    "gpu": (
        {"memory_used_mib": 52_000, "utilization_percent": 96, "power_w": 620, "temperature_c": 64},
        {"sm_clock_mhz": 1950, "sm_clock_max_mhz": 1980, "power_limit_w": 700}
        | {"throttle_reasons": 0, "ecc_uncorrected_total": 0},
    ),
    "gpu_process": ({}, {"memory_mib": 51_000}),
    "allocator": (
        {"allocated_mib": 4e4},
        {"reserved_mib": 5e4, "peak_mib": 4.8e4}
        | dict[str, float](allocated_mib_total=1e6, retries_total=0, steps_total=0),
    ),
    "process": ({"cpu_percent": 100, "rss_mib": 9000, "own_mib": 8000, "loader_mib": 2000}, {}),
    "host": (
        {"cpu_percent": 40, "ram_used_mib": 4e5, "shm_used_mib": 900, "disk_read_mib_per_s": 80},
        {"ram_limit_mib": 2e6, "shm_total_mib": 1e6, "disk_write_mib_per_s": 0}
        | {"oom_kills_total": 0},
    ),
}
_VARIANTS = 256  # of noisy rows; drawing each number anew would take more CPU than the server does

Columns = dict[str, list[float | None]]


def _step_columns(noise: random.Random, rows: int, step_ms: float) -> Columns:
    phases = {
        f"{phase}_ms": [step_ms * share / 100 * noise.uniform(0.98, 1.02) for _ in range(rows)]
        for phase, share in _PHASE_SHARES.items()
    }
    return {
        "step_ms": [sum(row) for row in zip(*phases.values(), strict=True)],
        **{name: list(values) for name, values in phases.items()},
        "gc_ms": [noise.random() * (noise.random() < 0.2) for _ in range(rows)],
        **{name: [float(value)] * rows for name, value in _STEADY_STEP.items()},
    }


class _Numbers(NamedTuple):
    columns: Columns
    header: wire.Header
    packed: list[bytes]  # each row, without its time and step


@functools.cache
def _variants(kind: SeriesKind, rows: int, steps_per_s: int) -> list[_Numbers]:
    found = []
    for noise in map(random.Random, range(_VARIANTS)):
        columns: Columns
        if kind == "steps":
            columns = _step_columns(noise, rows, 1000 / steps_per_s)
        elif kind == "logged":
            columns = {"loss": [noise.uniform(2, 3) for _ in range(rows)], "lr": [3e-4] * rows}
        else:
            moving, steady = _READINGS[kind]
            columns = {
                name: [value * noise.uniform(0.99, 1.01) for _ in range(rows)]
                for name, value in moving.items()
            }
            columns |= {name: [float(value)] * rows for name, value in steady.items()}
        packed = [struct.pack(f"<{len(row)}d", *row) for row in zip(*columns.values(), strict=True)]
        header = wire.Header(kind, kind not in _READINGS, tuple(columns))
        found.append(_Numbers(columns, header, packed))
    return found


@functools.cache
def _calls(is_culprit: bool) -> list[wire.Collective]:
    done = [
        wire.Collective(n, "all_reduce", 6_553_600, True, dtype="Float", order=n)
        for n in range(900, 948)
    ]
    open_call = wire.Collective(
        948, "all_reduce", 6_553_600, call_site=_LOOP, dtype="Float", order=948
    )
    return done if is_culprit else [*done[1:], open_call]


_TIME, _TIME_AND_STEP = struct.Struct("<d").pack, struct.Struct("<dd").pack
_Rows = tuple[_Numbers, str, list[float], list[int] | None]  # with their lane, times and steps


class Rank:
    """With a ``bundler``, a batch's tables go there, packed as a relay would pack them."""

    def __init__(
        self, run_id: str, number: int, world_size: int, steps_per_s: int = STEPS_PER_S
    ) -> None:
        self.number, self.step, self.seq, self.interval_s = number, 0, 0, 1
        self.process_id = f"{run_id}-{number}"
        self.host, self.pid = f"node-{number // GPUS_PER_HOST}", 1000 + number
        self.uuid = f"GPU-{number:08x}-aaaa-bbbb-cccc-dddddddddddd"
        self._rank = rank = number % world_size  # ``number`` places it on a host and a GPU
        self._identity = wire.Identity(
            run_id, run_id, rank=rank, world_size=world_size, node=self.host, cohort="0"
        )
        self._noise, self._steps_per_s = random.Random(number), steps_per_s
        self._reading_s = pacing.reading_s(world_size)
        self._read_to: int | None = None
        self._lanes: dict[SeriesKind, str] = {
            "gpu": self.uuid,
            "gpu_process": f"{self.uuid}/{self.pid}",
            "allocator": f"{rank}/0",
            "process": str(rank),
            **({} if rank % GPUS_PER_HOST else {"host": self.host}),
        }
        slowest_s = {phase: share / 90 / steps_per_s for phase, share in _PHASE_SHARES.items()}
        self._slowest_s = {"step": 1.1 / steps_per_s, **slowest_s}

    def hello(self, at_s: float = 0.0) -> wire.Hello:
        who = self._identity
        return wire.Hello(wire.PROTOCOL, self.process_id, "rank", who, self.host, self.pid, at_s)

    def training(
        self, at_s: float, seconds: int = 1, bundler: bundles.Bundler | None = None
    ) -> wire.Batch:
        count, rows = seconds * self._steps_per_s, list[_Rows]()
        numbers = list(range(self.step + 1, self.step + count + 1))
        self.step += count
        times_s = [max(at_s - (self.step - step) / self._steps_per_s, 0) for step in numbers]
        for kind in ("steps", "logged") if count else ():
            rows.append((self._pick(kind, count), str(self._rank), times_s, numbers))
        return self._batch(wire.Batch(at_s, status=self._status("forward", 0.01)), rows, bundler)

    def hanging(
        self,
        at_s: float,
        for_s: float,
        is_culprit: bool,
        stall: wire.Stall | None = None,
        bundler: bundles.Bundler | None = None,
    ) -> wire.Batch:
        status = self._status("backward" if is_culprit else "wait", for_s)
        return self._batch(wire.Batch(at_s, status=status, stall=stall), [], bundler)

    def stall(self, is_culprit: bool, with_entries: bool = True) -> wire.Stall:
        """The agent sends the stacks first, and then again with the flight recorder's entries."""
        frames = [_LOOP, *_TORCH, *([STUCK_AT] if is_culprit else [])]
        return wire.Stall(
            self.step,
            6 * self.step,
            [wire.Thread("MainThread", frames, "training"), *_OTHER_THREADS],
            [wire.Group("0", None, "nccl", _calls(is_culprit), 600.0)] if with_entries else [],
            [wire.Child(self.pid * 10 + n, "S", 80.5, "do_poll") for n in range(LOADER_WORKERS)],
            has_unfinished=not is_culprit,
        )

    def _pick(self, kind: SeriesKind, rows: int = 1) -> _Numbers:
        return _variants(kind, rows, self._steps_per_s)[self._noise.getrandbits(16) % _VARIANTS]

    def _readings(self, at_s: float) -> Iterator[_Rows]:
        """One for each second since the last, or in a very large job for each few seconds."""
        period = int(at_s // self._reading_s)
        count = 1 if self._read_to is None else min(period - self._read_to, self.interval_s)
        self._read_to = period
        times_s = [float((period - age) * self._reading_s) for age in reversed(range(count))]
        for kind, lane in self._lanes.items() if count > 0 else ():
            yield self._pick(kind, count), lane, times_s, None

    def _batch(
        self, batch: wire.Batch, rows: list[_Rows], bundler: bundles.Bundler | None
    ) -> wire.Batch:
        batch.seq = self.seq = self.seq + 1
        if self.seq == 1:
            index = self.number % GPUS_PER_HOST
            batch.identity, batch.facts = self._identity, self._facts()
            batch.gpus = [wire.Gpu(self.uuid, index, "NVIDIA H100", 81_559, {self.pid: 51_000})]
        rows += self._readings(batch.at_s)
        if bundler is None:
            batch.tables = [
                wire.Table(numbers.header.kind, lane, times_s, numbers.columns, steps)
                for numbers, lane, times_s, steps in rows
            ]
        else:
            batch.process_id = self.process_id
            bundler.add(batch, map(_packed, rows))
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
            loader_workers=LOADER_WORKERS,
        )

    def _status(self, phase: Phase, for_s: float) -> wire.Status:
        step = self.step
        status = wire.Status(step, phase, 6 * step, for_s, for_s, for_s, None, self._slowest_s)
        status.batches = status.forwards = status.backwards = step
        status.group_timeout_s, status.loader_busy_share = 600.0, 0.3
        status.progress = wire.Progress("loader", step, 10**7, "batches", self._steps_per_s, 1)
        status.interval_s = self.interval_s
        return status


def _packed(rows: _Rows) -> tuple[wire.Header, str, bytes]:
    numbers, lane, times_s, steps = rows
    starts = map(_TIME, times_s) if steps is None else map(_TIME_AND_STEP, times_s, steps)
    return numbers.header, lane, b"".join(map(bytes.__add__, starts, numbers.packed))
