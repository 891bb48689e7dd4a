"""The memory limit that a container or a scheduler puts on this process, in cgroup v1 or v2."""

from __future__ import annotations

import math
import re
import time
from pathlib import Path

LIMITS_HOLD_S = 10.0  # they hardly ever change
_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read(path).splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


class MemoryGroup:
    def __init__(self, root: Path = Path("/")) -> None:
        groups = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
        paths = {kind: group[-1] for group in groups for kind in "".join(group[1:2]).split(",")}
        self._is_v1 = "memory" in paths
        mount = root / "sys/fs/cgroup" / ("memory" if self._is_v1 else "")
        own = Path(paths.get("memory" if self._is_v1 else "", "/").lstrip("/"))
        # Innermost first. A container sees its own group at the mount, under the host's name.
        self._folders = [mount / part for part in (own, *own.parents) if ".." not in part.parts]
        self._limits: dict[Path, float] = {}
        self._limits_due_at = 0.0
        name = "memory.oom_control" if self._is_v1 else "memory.events"
        self._kill_counts = [*(folder / name for folder in self._folders), root / "proc/vmstat"]

    def used_and_limit(self, physical_bytes: int) -> tuple[int, int] | None:
        """In bytes, for the tightest limit; None if none is below the machine's own memory."""
        limit_file, usage_file, prefix = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            if self._is_v1
            else ("memory.max", "memory.current", "")
        )
        if time.monotonic() >= self._limits_due_at:
            self._limits = {f: _number(f / limit_file) or math.inf for f in self._folders}
            self._limits_due_at = time.monotonic() + LIMITS_HOLD_S
        limits = self._limits
        # Of equal limits the outermost is reached first.
        folder = min(reversed(self._folders), key=limits.__getitem__)
        if limits[folder] >= physical_bytes or (used := _number(folder / usage_file)) is None:
            return None
        # Cached files fill any limit in time, and are given back on demand.
        counters = _counters(folder / "memory.stat")
        cache = sum(counters.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
        return max(used - cache, 0), int(limits[folder])

    def oom_kills(self) -> int | None:
        """In this process's group where the kernel counts them so, otherwise on the whole host."""
        for path in self._kill_counts:
            if found := _OOM_KILLS.search(_read(path)):
                self._kill_counts = [path]
                return int(found[1])
        return None
