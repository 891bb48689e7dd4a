"""The file that a thread waits for, found without touching it: a dead mount would block."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from stallwatch._core import wire
from stallwatch._mounts import network_mount


def note_path(thread: wire.Thread, path: str, pid: int) -> None:
    """Record the file that a thread of this process waits for."""
    with contextlib.suppress(OSError):
        path = os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), path))
        table = Path(f"/proc/{pid}/mounts").read_text(errors="replace")
        kind = network_mount(_as_opened(path, pid), table)
        thread.network_mount = kind and wire.clip(kind)
    thread.path = wire.clip(path, wire.MAX_LINE_CHARS)


def _as_opened(path: str, pid: int) -> str:
    """A folder of checkpoints is often a link, which the kernel has resolved for an open file."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.path.basename(target := os.readlink(descriptor)) == os.path.basename(path):
                return target
    return path
