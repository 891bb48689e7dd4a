"""Made-up GPU readings for the demo's job, and for nothing else. Each is marked as simulated."""

from __future__ import annotations

import random
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

from stallwatch._core.wire import Gpu
from stallwatch._rows import Row
from stallwatch._telemetry import nvml

TOTAL_MIB, USUAL_MIB, HEAVY_MIB = 24_576.0, 9_200.0, 19_800.0
IDLE_W, LIMIT_W = 60.0, 350.0
FAULTY_RANK = 1
STALLED_AFTER_S = 2.0


class SimulatedGpus:
    """One GPU for each rank, whose readings follow what the job does."""

    def __init__(self) -> None:
        self.pids: list[int] = []
        self.fault: str | None = None
        self._scenario, self._on_gpus = "", False
        self._stepped_at = time.monotonic()
        self._begun = threading.Event()
        self._open_real = nvml.open_devices

    @classmethod
    def offer(cls) -> SimulatedGpus:
        """Steps in for the driver, if it should turn out that there is none."""
        simulation = cls()
        nvml.open_devices = simulation._open
        return simulation

    def begin(self, pids: list[int], scenario: str, on_gpus: bool) -> None:
        self.pids, self._scenario, self._on_gpus = pids, scenario, on_gpus
        self._begun.set()

    def note_step(self, faulty: bool) -> None:
        self._stepped_at = time.monotonic()
        self.fault = self._scenario if faulty else None

    @property
    def is_stalled(self) -> bool:
        return self._scenario == "hang" and time.monotonic() - self._stepped_at > STALLED_AFTER_S

    def _open(self) -> list[Any]:
        self._begun.wait()
        # An imbalance is between GPUs, so with too few real ones there would be nothing to see.
        if self._on_gpus or self._scenario != "imbalance":
            try:
                return self._open_real()
            except nvml.NoDriverError:
                pass
        return [_Device(self, index) for index in range(len(self.pids))]


@dataclass
class _Device:
    job: SimulatedGpus
    index: int
    temperature_c: float = 55.0

    @property
    def uuid(self) -> str:
        return f"GPU-simulated-{socket.gethostname()}-{self.index}"

    def read(self, at_s: float = 0.0, measure: object = None) -> tuple[Gpu, Row]:
        """``measure`` would ask a relay, which knows only real GPUs."""
        faulty = self.index == FAULTY_RANK
        load = effort = random.uniform(0.92, 0.98)
        if self.job.is_stalled:
            # A rank that waits in NCCL keeps its GPU busy, at little power.
            load, effort = (0.0, 0.0) if faulty else (1.0, 0.15)
        elif self.job.fault == "straggler":
            effort *= 0.65
            load = effort if faulty else load
        memory_mib = HEAVY_MIB if faulty and self.job.fault == "imbalance" else USUAL_MIB
        self.temperature_c += 0.1 * (38 + self.index + 34 * effort - self.temperature_c)
        gpu = Gpu(self.uuid, self.index, "Simulated GPU", TOTAL_MIB, simulated=True)
        gpu.process_mib = {self.job.pids[self.index]: memory_mib}
        return gpu, {
            "memory_used_mib": memory_mib,
            "utilization_percent": round(100 * load),
            "power_w": IDLE_W + 0.9 * effort * (LIMIT_W - IDLE_W),
            "power_limit_w": LIMIT_W,
            "temperature_c": round(self.temperature_c),
        }
