"""Lets a run's processes on one host agree who does a shared task, and recognise each other.

A claim is a name in Linux's abstract socket namespace: it needs no file, and the kernel frees it
when its holder dies, so another rank takes over.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
import threading


class Claims:
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._held: dict[str, socket.socket] = {}
        self._closed = False
        self._lock = threading.Lock()

    def take(self, name: str) -> bool:
        """True if this process holds the claim, now or from before."""
        if sys.platform != "linux":
            return os.environ.get("LOCAL_RANK", "0") == "0"
        with self._lock:
            if name not in self._held and not self._closed:
                try:
                    self._held[name] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                    self._held[name].bind(self._address(name))
                except OSError:
                    if name in self._held:
                        self._held.pop(name).close()
            return name in self._held

    def is_taken(self, name: str) -> bool:
        """By any of the run's processes, this one included."""
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe,
        ):
            probe.connect(self._address(name))
            return True
        return False

    def follow_run(self, run_id: str) -> None:
        with self._lock:
            if run_id != self._run_id:
                self._run_id = run_id
                self._release()

    def close(self) -> None:
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Takes no lock: in a forked child its holder may be gone."""
        self._closed = True
        self._release()

    def _release(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _address(self, name: str) -> str:
        whole = f"{os.getuid()}/{self._run_id}/{name}"
        return "\0stallwatch-" + hashlib.sha256(whole.encode()).hexdigest()[:32]


fault_runners = Claims("on-fault")  # each `stallwatch run` that has such a command holds its id
node_speakers = Claims("warnings")  # on a node without that command, one of its ranks does


def worker_mark(pid: int) -> str:
    """Held by the run's worker with this pid."""
    return f"pid {pid}"


def user_mark(uuid: str) -> str:
    """Held by a worker of the run that has memory on this GPU."""
    return f"uses {uuid}"
