"""CPU, memory and disks, of the host and of this process. Each reading fails on its own."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from pathlib import Path

import psutil

from stallwatch._probes.worker_pids import worker_pids
from stallwatch._rows import Row, Rows
from stallwatch._telemetry.cgroup import MemoryGroup
from stallwatch._telemetry.claims import Claims
from stallwatch._telemetry.nvml import MIB

SHORTEST_SPAN_S = 0.2  # the kernel counts CPU time in ticks
_UNREADABLE = (OSError, RuntimeError, ValueError, psutil.Error)


def _resident_mib(pid: int | str, *kinds: bytes) -> float | None:
    """From counters. What forked workers still share could be told only by walking their pages."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
        return sum(int(status.split(b"\n%b:" % kind)[1].split(None, 1)[0]) for kind in kinds) / 1024
    except (OSError, IndexError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _is_physical(disk: str) -> bool:
    return os.path.exists(f"/sys/block/{disk}/device")


class HostSampler:
    def __init__(self, rows: Rows, claims: Claims, host: str) -> None:
        self.shm_total_mib: float | None = None
        self._rows, self._claims, self._host = rows, claims, host
        self._group = MemoryGroup()
        self._process = psutil.Process()
        self._counters: dict[str, tuple[float, float]] = {}  # name -> when, value

    def sample(self) -> None:
        now = time.monotonic()
        own: Row = {"cpu_percent": self._rate("process", 100 * time.process_time())}
        with contextlib.suppress(*_UNREADABLE):
            own["rss_mib"] = self._process.memory_info().rss / MIB
            # Mapped files count as resident, but are given back on demand.
            own["own_mib"] = _resident_mib("self", b"RssAnon", b"RssShmem")
        if workers := [mib for pid in worker_pids() if (mib := _resident_mib(pid, b"RssAnon"))]:
            own["loader_mib"] = sum(workers)
        self._rows.add("process", now, own)

        row: Row = {}
        with contextlib.suppress(*_UNREADABLE):
            shm = shutil.disk_usage("/dev/shm")
            self.shm_total_mib = shm.total / MIB or None  # 0 stands for no limit
            row = {"shm_used_mib": shm.used / MIB, "shm_total_mib": self.shm_total_mib}
        if self._claims.take(f"host {self._host}"):
            for reading in (self._cpu, self._ram, self._disks):
                with contextlib.suppress(*_UNREADABLE):
                    row |= reading()
            row["oom_kills_total"] = self._group.oom_kills()
            self._rows.add("host", now, row, lane=self._host)

    def _cpu(self) -> Row:
        # psutil.cpu_percent() would reset the interval that the user's own calls measure.
        times = psutil.cpu_times()._asdict()
        busy_s = sum(times.get(name, 0) for name in ("user", "nice", "system", "irq", "softirq"))
        percent = self._rate("cpu", 100 * busy_s / (os.cpu_count() or 1))
        return {"cpu_percent": percent and min(percent, 100)}

    def _ram(self) -> Row:
        ram = psutil.virtual_memory()
        whole = (ram.total - ram.available, ram.total)
        used, limit = self._group.used_and_limit(ram.total) or whole
        return {"ram_used_mib": used / MIB, "ram_limit_mib": limit / MIB}

    def _disks(self) -> Row:
        # Partitions, RAID and loop devices would count the same bytes again.
        named = psutil.disk_io_counters(perdisk=True, nowrap=False) or {}
        disks = [disk for name, disk in named.items() if _is_physical(name)]
        if not disks:
            return {}
        return {
            "disk_read_mib_per_s": self._rate("read", sum(d.read_bytes for d in disks) / MIB),
            "disk_write_mib_per_s": self._rate("write", sum(d.write_bytes for d in disks) / MIB),
        }

    def _rate(self, counter: str, value: float) -> float | None:
        """Growth per second since the counter's last rate."""
        now = time.monotonic()
        then, before = self._counters.setdefault(counter, (now, value))
        if now - then < SHORTEST_SPAN_S:
            return None
        self._counters[counter] = (now, value)
        return (value - before) / (now - then) if value >= before else None
