"""Keeps the end of a job's stderr, where native code and launchers say why they gave up."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import stat
import subprocess
import termios
from types import FrameType

from stallwatch._core.wire import MAX_TEXT_CHARS, clip
from stallwatch._guard import start_thread

_STDERR = 2
_READ_BYTES = 2**16
_MAX_BUFFERED_BYTES = 2**20  # by a pipe or a terminal; what comes after it is a grandchild's
# Waits for us to end, however we do, and then relays for whoever still writes.
# Slurm signals every process of a step, whatever its session.
_BACKUP_RELAY = (
    "/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2; read -r _ <&2; exec cat 2>/dev/null"
)  # fmt: skip


class Stderr:
    """Leaves stderr alone, and keeps nothing."""

    for_job: int | None = None

    def start(self, job: subprocess.Popen[bytes]) -> None:
        pass

    def drain(self) -> None:
        """Pass on all that the job wrote before it ended."""

    def tail(self) -> str | None:
        kept = self._last_bytes()
        if len(kept) >= MAX_TEXT_CHARS:  # half a secret could not be recognised
            kept = kept.split(maxsplit=1)[-1] if kept.strip() else b""
        return clip(kept.decode(errors="replace"), MAX_TEXT_CHARS) or None

    def _last_bytes(self) -> bytes:
        return b""


class _File(Stderr):
    """A file can be read back, so the job writes to it directly, in step with its stdout."""

    def __init__(self) -> None:
        self._reader = os.open(f"/proc/self/fd/{_STDERR}", os.O_RDONLY)
        self._start = os.fstat(self._reader).st_size

    def _last_bytes(self) -> bytes:
        try:
            offset = max(self._start, os.fstat(self._reader).st_size - MAX_TEXT_CHARS)
            return os.pread(self._reader, MAX_TEXT_CHARS, offset)
        except OSError:
            return b""


class _Pipe(Stderr):
    for_job: int

    def __init__(self) -> None:
        self._source, self.for_job = self._open()
        self._kept = b""
        self._job_ended, self._tell_job_ended = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._backup_relay = subprocess.Popen(
            _BACKUP_RELAY,
            stdin=self._source,
            stdout=_STDERR,
            stderr=lifeline,
            cwd="/",
            start_new_session=True,
        )
        os.close(lifeline)

    def _open(self) -> tuple[int, int]:
        return os.pipe()

    def start(self, job: subprocess.Popen[bytes]) -> None:
        os.close(self.for_job)
        self._thread = start_thread("stderr", self._relay)

    def drain(self) -> None:
        os.close(self._tell_job_ended)
        self._thread.join()

    def _last_bytes(self) -> bytes:
        return self._kept

    def _relay(self) -> None:
        waiting = select.poll()
        for descriptor in (self._source, self._job_ended):
            waiting.register(descriptor, select.POLLIN)
        bytes_left = _MAX_BUFFERED_BYTES
        try:
            while bytes_left > 0:
                ready = dict(waiting.poll())
                if self._job_ended in ready:  # look again: it may have written in between
                    ready = dict(waiting.poll())
                if self._source not in ready or not (data := os.read(self._source, _READ_BYTES)):
                    break
                self._kept = (self._kept + data)[-MAX_TEXT_CHARS:]
                bytes_left -= len(data) if self._job_ended in ready else 0
                _write_all(data)
        except OSError:
            pass  # a terminal's way to say end-of-file, or our own reader has gone
        finally:
            os.close(self._source)
            os.close(self._lifeline)


class _Terminal(_Pipe):
    """The job still sees a terminal, of the same size, so colours and progress bars stay."""

    def _open(self) -> tuple[int, int]:
        ours, theirs = os.openpty()
        modes = termios.tcgetattr(_STDERR)
        modes[1] &= ~termios.OPOST  # the real terminal translates line ends
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        self._control = os.dup(ours)
        self._copy_size()
        return ours, theirs

    def start(self, job: subprocess.Popen[bytes]) -> None:
        def resized(number: int, frame: FrameType | None) -> None:
            self._copy_size()
            job.send_signal(number)  # it may have asked before the size was copied

        signal.signal(signal.SIGWINCH, resized)
        super().start(job)

    def _copy_size(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._control, termios.TIOCSWINSZ, size)


def _write_all(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            select.select([], [_STDERR], [])
        except BrokenPipeError:
            raise  # the job should learn of it, as it would without us
        except OSError:
            return  # a closed terminal or a full disk


def watch_stderr() -> Stderr:
    with contextlib.suppress(OSError, termios.error):
        if stat.S_ISREG(os.fstat(_STDERR).st_mode):
            with contextlib.suppress(OSError):
                return _File()
        return _Terminal() if os.isatty(_STDERR) else _Pipe()
    return Stderr()
