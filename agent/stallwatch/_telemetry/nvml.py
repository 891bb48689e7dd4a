"""The one gateway to NVIDIA's driver. Each reading fails on its own, as None.

Any call here may block for good on a sick driver.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from stallwatch._core.columns import NVML_CALLS
from stallwatch._core.wire import Gpu, clip
from stallwatch._rows import Row
from stallwatch._telemetry.activity import Activity

MIB = 2**20
MAX_XIDS_AT_ONCE = 32
_PROCESSES = "GetComputeRunningProcesses_v3 GetComputeRunningProcesses_v2"
_TOO_NEW = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, 25)  # 25: a structure's version is unknown


class NoDriverError(Exception):
    pass


class OutOfReachError(Exception):
    """The driver counts the GPU but will not open it: it is another job's, or already lost."""


def _text(value: str | bytes | None) -> str | None:
    if value is None:
        return None
    return clip(value.decode(errors="replace") if isinstance(value, bytes) else value)


class Measurement(NamedTuple):
    total_mib: float | None
    row: Row
    process_mib: dict[int, float | None] | None
    is_lost: bool


class Device:
    """Opened by its first ``read``, so that a GPU which blocks there holds up no other."""

    def __init__(self, index: int) -> None:
        self.index, self.uuid = index, ""
        self._handle: Any = None
        self._name: str | None = None
        self._instances: dict[str, Any] = {}  # MIG: UUID -> handle
        self._processes: dict[int, float | None] | None = None
        self._lost = False
        self._lost_at_s: float | None = None
        self._xid_at_s: dict[int, float] = {}
        self._events: Any = None
        self._activity: Activity | None = None
        self._reads = 0

    def read(
        self, at_s: float = 0.0, measure: Callable[[], Measurement] | None = None
    ) -> tuple[Gpu, Row]:
        """What the GPU is, and a row of numbers. A new fault gets the time ``at_s``."""
        if not self.uuid:
            self.open()
        was_lost = self._lost
        self._reads += 1
        self._collect_xids(at_s)
        # Every rank reads a GPU once. The counters are for its sampler alone, as with Xids.
        found = (measure or self.measure)() if self._reads > 1 else self.measure(counters=False)
        total_mib, row, processes, self._lost = found
        if not self._lost:  # a lost GPU keeps its last list, which says whose it was
            self._processes = processes
        elif not was_lost or self._lost_at_s is None:
            self._lost_at_s = at_s
        gpu = Gpu(self.uuid, self.index, self._name, total_mib, self._processes)
        gpu.mig_uuids = list(self._instances)
        gpu.lost, gpu.lost_at_s = self._lost, self._lost_at_s
        gpu.xids, gpu.xid_at_s = list(self._xid_at_s), dict(self._xid_at_s)
        return gpu, row

    def measure(self, counters: bool = True) -> Measurement:
        self._lost = False
        total_mib, used_mib = self._memory_mib()
        load = self._ask("GetUtilizationRates", self._handle)
        row: Row = {"memory_used_mib": used_mib, "utilization_percent": load and load.gpu}
        for column, call in NVML_CALLS.items():
            arguments = (getattr(pynvml, "NVML_" + name) for name in call.constants)
            value = self._ask(call.names, self._handle, *arguments)
            row[column] = None if value is None else value / call.divisor
        if self._activity is not None and counters:
            row |= self._activity.read()
        return Measurement(total_mib, row, self._process_mib(), self._lost)

    def open(self) -> None:
        self._handle = self._ask("GetHandleByIndex", self.index)
        uuid = None if self._handle is None else _text(self._ask("GetUUID", self._handle))
        if not uuid:
            raise OutOfReachError
        self._name = _text(self._ask("GetName", self._handle))
        modes = self._ask("GetMigMode", self._handle)
        if modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(self._ask("GetMaxMigDeviceCount", self._handle) or 0):
                handle = self._ask("GetMigDeviceHandleByIndex", self._handle, slot)
                if handle is not None and (name := _text(self._ask("GetUUID", handle))):
                    self._instances[name] = handle
        else:  # under MIG the counters belong to the instances, which may be other jobs'
            self._activity = Activity(self._handle)
        self.uuid = uuid

    def _memory_mib(self) -> tuple[float | None, float | None]:
        # Under MIG the whole GPU answers only to root.
        for handles in ([self._handle], self._instances.values()):
            parts = [part for part in map(self._memory_of, handles) if part is not None]
            if total := sum(part.total for part in parts):  # unified memory reports 0
                return total / MIB, sum(part.used for part in parts) / MIB
        return None, None

    def _memory_of(self, handle: Any) -> Any:
        # Version 2 leaves out the driver's own reservation, as nvidia-smi does.
        version = getattr(pynvml, "nvmlMemory_v2", None)
        newer = version and self._ask("GetMemoryInfo", handle, version)
        return newer or self._ask("GetMemoryInfo", handle)

    def _process_mib(self) -> dict[int, float | None] | None:
        for handles in ([self._handle], self._instances.values()):
            lists = [self._ask(_PROCESSES, handle) for handle in handles]
            if any(listed is not None for listed in lists):
                return {
                    entry.pid: None if entry.usedGpuMemory is None else entry.usedGpuMemory / MIB
                    for listed in lists
                    for entry in listed or ()
                    if entry.pid < 2**31  # a hidden process may be given as -1
                }
        return None

    def _collect_xids(self, at_s: float) -> None:
        try:
            # Every rank reads a GPU once, to learn what it is. Only its sampler needs to listen.
            if self._reads == 2:
                events = pynvml.nvmlEventSetCreate()
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(self._handle, kind, events)
                self._events = events
            for _ in range(0 if self._events is None else MAX_XIDS_AT_ONCE):
                xid = pynvml.nvmlEventSetWait_v2(self._events, 0).eventData
                if xid < 2**32:
                    self._xid_at_s[xid] = at_s
        except pynvml.NVMLError:
            return  # silence is a timeout

    def _ask(self, names: str, *arguments: Any) -> Any:
        for name in names.split():
            try:
                if function := getattr(pynvml, "nvmlDevice" + name, None):
                    return function(*arguments)
            except pynvml.NVMLError as error:
                self._lost = self._lost or error.value == pynvml.NVML_ERROR_GPU_IS_LOST
                if error.value not in _TOO_NEW:
                    break
        return None


def open_devices() -> list[Device]:
    """Every GPU that the driver counts, in nvidia-smi's order."""
    try:
        pynvml.nvmlInit()
        return [Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise NoDriverError(str(error)) from None


def driver_version() -> str | None:
    try:
        return _text(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None
