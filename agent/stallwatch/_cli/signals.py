"""Passes on the signals that were sent to `stallwatch run` alone.

A terminal or `kill` may signal the whole process group, and Slurm signals every process of a
step. The job then has the signal already. A signal does not say whom it was sent to, so a shell
stands by in the group, and tells which ones it gets too.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import signal
import subprocess
import threading
import time

from stallwatch._guard import start_thread

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
_SPREAD_S = 0.1  # Slurm signals one process after the other
_TOGETHER_S = 0.5
_ANSWER_LIMIT_S = 2.0
# Prints each signal's number, and 0 for each line that it reads. It ends with its input.
_BYSTANDER = (
    'for n; do trap "echo $n; signalled=1" $n; done; '
    'while signalled=; do if read -r _; then echo 0; elif [ -z "$signalled" ]; then exit; fi; done'
)


class Forwarder:
    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._received: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        self._shared_at: dict[int, float] = {}
        self._answered = threading.Event()
        self._bystander: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # twice is better than never
            self._bystander = subprocess.Popen(
                ["/bin/sh", "-c", _BYSTANDER, "sh", *(str(int(n)) for n in FORWARDED)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
            )
            start_thread("bystander", self._listen)
        start_thread("signals", self._pass_on)

    def take(self, number: int) -> None:
        """Safe in a signal handler."""
        self._received.put((number, time.monotonic()))

    def _listen(self) -> None:
        assert self._bystander is not None
        for line in self._bystander.stdout or ():
            if number := int(line):
                self._shared_at[number] = time.monotonic()
            else:
                self._answered.set()

    def _pass_on(self) -> None:
        while True:
            number, received_at = self._received.get()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if not self._has_job_got(number, received_at):
                    self._job.send_signal(number)

    def _has_job_got(self, number: int, received_at: float) -> bool:
        if not (self._bystander and self._bystander.stdin):
            return False
        if os.getpgid(self._job.pid) != os.getpgrp():  # as under `timeout` or `setsid`
            return False
        time.sleep(max(received_at + _SPREAD_S - time.monotonic(), 0))
        self._answered.clear()
        with contextlib.suppress(BrokenPipeError):
            self._bystander.stdin.write(b"\n")
            self._answered.wait(_ANSWER_LIMIT_S)  # after which it has told all that it got
        return self._shared_at.get(number, -math.inf) > received_at - _TOGETHER_S
