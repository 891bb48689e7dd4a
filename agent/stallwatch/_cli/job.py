"""The user's command as a child process that behaves as if we were not there."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType

from stallwatch._cli.signals import FORWARDED, STOPPING, Forwarder
from stallwatch._cli.stderr import watch_stderr
from stallwatch._cli.support import CommandError
from stallwatch._core.errors.exits import signal_name
from stallwatch._core.wire import Ending
from stallwatch._guard import start_thread

# torchrun turns a signal that was sent to it alone into an exception and exit code 1.
_TORCHRUN_STOPPED = re.compile(r"SignalException: Process \d+ got signal: (\d\d?)\b")
_LAST_WORDS_CHARS = 2000
_HANGUP_GRACE_S = 120.0  # a job that runs on for longer has survived the loss of its terminal


def cannot_start(command: Sequence[str], error: OSError) -> CommandError:
    exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell would
    return CommandError(f"cannot start {command[0]}: {error.strerror}", exit_code)


def exit_like(return_code: int) -> int:
    """Die of the signal that the job died of, so that shells and schedulers see the same end."""
    if return_code < 0:
        if -return_code in (*FORWARDED, signal.SIGKILL) and -return_code != signal.SIGQUIT:
            with contextlib.suppress(OSError):
                signal.signal(-return_code, signal.SIG_DFL)
            os.kill(os.getpid(), -return_code)
        return 128 - return_code  # for signals that would leave a core dump of ours
    return return_code


def _ignores(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as status:
        masks = (line.split()[1] for line in status if line.startswith("SigIgn"))
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False


class Job:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._stopped_by: str | None = None
        self._stopped_at = 0.0
        self._ended = threading.Event()
        self._stderr = watch_stderr()
        try:
            self._process = subprocess.Popen(
                command, env=environment, close_fds=False, stderr=self._stderr.for_job
            )
        except OSError as error:
            raise cannot_start(command, error) from None
        self._stderr.start(self._process)
        self._forwarder = Forwarder(self._process)
        for number in FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._forward)
        start_thread("job", self._await_exit)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def return_code(self) -> int:
        return self._process.returncode

    def wait(self, limit_s: float | None) -> Ending | None:
        if not self._ended.wait(limit_s):
            return None
        code = self.return_code
        tail = self._stderr.tail() if code else None  # a job that went well keeps its output
        if self._stopped_by == "SIGHUP" and time.monotonic() - self._stopped_at > _HANGUP_GRACE_S:
            self._stopped_by = None
        relayed = _TORCHRUN_STOPPED.search((tail or "")[-_LAST_WORDS_CHARS:])
        return Ending(
            exit_code=code if code >= 0 else None,
            signal=signal_name(-code) if code < 0 else None,
            stopped_by=self._stopped_by or (signal_name(int(relayed[1])) if relayed else None),
            stderr_tail=tail,
        )

    def outwait(self, work: threading.Thread) -> None:
        """After the job's end: until ``work`` is done, or a signal asks us to stop."""
        stopped_at = self._stopped_at
        while work.is_alive() and self._stopped_at == stopped_at:
            work.join(0.1)

    def _await_exit(self) -> None:
        self._process.wait()
        try:
            self._stderr.drain()
        finally:
            self._ended.set()

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if number in STOPPING and not (number == signal.SIGHUP and _ignores(self.pid, number)):
            self._stopped_by, self._stopped_at = signal_name(number), time.monotonic()
        self._forwarder.take(number)
