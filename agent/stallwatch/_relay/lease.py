"""A rank's hold on its host's relay. The first to want one starts it, and it ends with the last.

The rank never depends on it: whatever goes wrong here, it reports by itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from stallwatch._core import pacing
from stallwatch._core.wire import Identity
from stallwatch._relay.channel import Channel
from stallwatch._settings import Settings

FEWEST_RANKS = 4  # on a host; fewer are not worth a process
FIRST_WAIT_S = 5.0  # a job that is over by then starts none
RETRY_S, LONGEST_RETRY_S = 5.0, 600.0
START_LIMIT_S = 10.0
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_SCRIPT = os.path.join(os.path.dirname(__file__), "process.py")
_INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Lease:
    def __init__(self, settings: Settings, identity: Callable[[], Identity]) -> None:
        self.address: str | None = None  # while the relay is up
        self._settings, self._identity = settings, identity
        self._held: Channel | None = None
        self._asked_for = ""
        self._began_at, self._retry_at, self._retry_s = time.monotonic(), 0.0, RETRY_S

    @property
    def is_awaited(self) -> bool:
        """Whether a first connection should wait for it: all of a job's ranks would be too many."""
        return self._identity().world_size > pacing.DETAILED_RANKS

    def is_ready(self, wait_s: float = 0.0) -> bool:
        """Starts the relay, if it is time."""
        if not self._is_wanted():
            return False
        try:
            self._held = self._held or self._ask()
            with contextlib.suppress(TimeoutError):
                self._held.next_message(0 if self.address else wait_s)
                self.address = self._asked_for
        except OSError:
            self.give_up()
        return self.address is not None

    def give_up(self) -> None:
        """For a while, and for longer each time."""
        self.close()
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, LONGEST_RETRY_S)

    def note_success(self) -> None:
        self._retry_s = RETRY_S

    def close(self) -> None:
        held, self._held, self.address = self._held, None, None
        if held is not None:
            held.close()

    def _is_wanted(self) -> bool:
        now, size = time.monotonic(), self._identity().world_size
        if sys.platform != "linux" or self._settings.relay == "off" or now < self._retry_at:
            return False
        if self._settings.relay == "on":
            return True
        local_sizes = (
            int(text) for n in _LOCAL_SIZES if (text := os.environ.get(n, "")).isdecimal()
        )
        is_time = self.is_awaited or now - self._began_at >= FIRST_WAIT_S
        return is_time and min(size, next(local_sizes, size)) >= FEWEST_RANKS

    def _ask(self) -> Channel:
        """One for each job, since a scheduler ends all of a job's processes together."""
        who, settings = self._identity(), self._settings
        job = (os.geteuid(), who.cohort or who.shared_run_id or who.run_id, who.project)
        way = (settings.server, settings.token, settings.ca_file)
        digest = hashlib.sha256(ascii((job, way)).encode()).hexdigest()[:32]
        self._asked_for = address = f"\0stallwatch-relay-{digest}"
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(address)
            except OSError:  # another rank was first
                return Channel.to(address)
            listener.listen(socket.SOMAXCONN)
            own = Channel.to(address)
            _start(listener, settings)
            return own


def _start(listener: socket.socket, settings: Settings) -> None:
    path = [_INSTALL_FOLDER, *(os.path.abspath(entry) for entry in reversed(sys.path))]
    way = Settings(server=settings.server, token=settings.token, ca_file=settings.ca_file)
    # In memory, since other users could read a token among the arguments.
    with open(os.memfd_create("stallwatch-relay"), "w+") as orders:
        json.dump({"path": path, "settings": dataclasses.asdict(way)}, orders)
        orders.seek(0)
        subprocess.run(
            [sys.executable, "-I", "-S", _SCRIPT, str(listener.fileno())],
            stdin=orders,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # it may outlast this rank, whose pipes must close
            pass_fds=[listener.fileno()],
            cwd="/",
            start_new_session=True,  # launchers signal whole process groups
            check=False,
        )
