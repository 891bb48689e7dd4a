"""Reads each GPU once a second, in whichever of the run's processes claimed it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from stallwatch._core.lanes import GpuProcessLane
from stallwatch._core.wire import Gpu
from stallwatch._guard import note
from stallwatch._relay.gpus import RelayedGpu
from stallwatch._rows import Row, Rows
from stallwatch._telemetry import nvml
from stallwatch._telemetry.claims import Claims, user_mark, worker_mark
from stallwatch._telemetry.poller import Poller

REOPEN_AFTER_S = 60.0
SILENT_AFTER_S = 10


class GpuSampler:
    def __init__(
        self,
        rows: Rows,
        claims: Claims,
        poller: Poller,
        origin: float,
        relay_address: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._origin, self._relay_address = origin, relay_address
        self._relayed: dict[int, RelayedGpu] = {}
        self.driver_version: str | None = None
        self._rows, self._claims, self._poller = rows, claims, poller
        # All by index, and copied before use: several threads may write them.
        self._known: dict[int, Gpu | None] = {}  # None until the GPU has answered
        self._sampled: dict[int, Gpu] = {}
        self._refused_at: dict[int, float] = {}
        self._asked_at: dict[int | None, float] = {}  # of the calls that have not returned
        self._has_warned = False

    @property
    def gpus(self) -> list[Gpu]:
        """Those that this process samples."""
        return [gpu for _, gpu in sorted(self._sampled.copy().items())]

    @property
    def inventory(self) -> list[Gpu | None]:
        """All that CUDA could use, whoever samples them; None for one that has not answered."""
        known = sorted(self._known.copy().items())
        return [gpu for index, gpu in known if index not in self._refused_at]

    def open(self) -> None:
        try:
            with self._asking(None):
                devices = nvml.open_devices()
        except nvml.NoDriverError as error:
            if self._claims.take("driver note"):
                note(f"no NVIDIA driver ({error}): no GPU readings; everything else works")
            return
        self._known = dict.fromkeys(device.index for device in devices)
        self._relayed = {d.index: RelayedGpu(d, self._relay_address) for d in devices}
        for device in devices:
            self._poller.add(functools.partial(self._sample, device))
        self._poller.add(self._read_driver_version, once=True)

    def close(self) -> None:
        for relayed in self._relayed.values():
            relayed.close()

    def warn_if_silent(self) -> None:
        now = time.monotonic()
        silent_s = now - min(self._asked_at.copy().values(), default=now)
        if silent_s > SILENT_AFTER_S and not self._has_warned and self._claims.take("driver note"):
            self._has_warned = True
            note(
                f"the NVIDIA driver has not answered for {SILENT_AFTER_S} s: GPU readings are "
                "missing until it does; everything else works"
            )

    @contextlib.contextmanager
    def _asking(self, index: int | None) -> Iterator[None]:
        self._asked_at[index] = time.monotonic()
        try:
            yield
        finally:
            del self._asked_at[index]

    def _read_driver_version(self) -> None:
        self.driver_version = nvml.driver_version()

    def _sample(self, device: nvml.Device) -> None:
        index, now = device.index, time.monotonic()
        if now - self._refused_at.get(index, -REOPEN_AFTER_S) < REOPEN_AFTER_S:
            return
        # By GPU and not by host: in containers each rank may see only its own.
        if self._known[index] is not None and not self._claims.take(device.uuid):
            self._sampled.pop(index, None)
            return
        try:
            with self._asking(index):
                gpu, row = device.read(now - self._origin, self._relayed[index].measure)
        except nvml.OutOfReachError:
            self._refused_at[index] = now
            return
        self._known[index] = gpu
        self._refused_at.pop(index, None)
        if self._claims.take(gpu.uuid):
            self._rows.add("gpu", now, row, lane=gpu.uuid)
            for pid, mib in self._own_processes(gpu).items():
                held: Row = {"memory_mib": mib}
                self._rows.add("gpu_process", now, held, lane=str(GpuProcessLane(gpu.uuid, pid)))
            self._sampled[index] = gpu

    def _own_processes(self, gpu: Gpu) -> dict[int, float | None]:
        listed = {} if gpu.lost else gpu.process_mib or {}
        # A container's pids are not the driver's, but the only process on a GPU we use is ours.
        if len(listed) == 1 and self._claims.is_taken(user_mark(gpu.uuid)):
            return listed
        return {pid: mib for pid, mib in listed.items() if self._claims.is_taken(worker_mark(pid))}
