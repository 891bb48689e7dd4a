"""The witness itself. It runs as a bare script and imports the agent only when it has news.

The rank writes a line of JSON to one pipe every second, and its faulthandler dumps go to another.
End-of-file on the first pipe is the rank's end. A third takes its loader workers' stacks to it.
"""

import contextlib
import json
import math
import os
import select
import signal
import sys
import time
from typing import Any

SILENCE_S = 3.0
TICK_S = 1.0
TICKS_TO_DUMP = 3
HANGUP_S = 5.0
MAX_DUMP_BYTES = 2**20


def read_stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on; none once the process is reaped."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            return file.read().rpartition(")")[2].split()
    except OSError:
        return []


def count_oom_kills() -> int | None:
    try:
        with open("/proc/vmstat") as file:
            return next(int(line.split()[1]) for line in file if line.startswith("oom_kill "))
    except (OSError, StopIteration):
        return None


class Witness:
    def __init__(
        self, pid: int, heartbeats: int, dumps: int, answers: int, last_call: int | None = None
    ) -> None:
        self._answers, self._last_call = answers, last_call
        self._pid, self._heartbeats, self._dumps = pid, heartbeats, dumps
        self._known: dict[str, Any] = {}
        self._unread = self._dump = b""
        self._silent_s = 0.0
        self._starved_ticks = 0
        self._oom_kills = [count_oom_kills()]
        self._reporter: Any = None
        self._terminal_seen_at = -math.inf
        os.set_blocking(dumps, False)
        # Slurm sends this two seconds before it suspends all of a job's processes, and this one.
        self._warnings, warn = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGTSTP, lambda *_: None)
        signal.set_wakeup_fd(warn)

    def watch(self) -> None:
        while not self._known.get("dismissed"):
            asleep_at = time.monotonic()
            if os.isatty(2):  # false once the terminal has closed
                self._terminal_seen_at = asleep_at
            pipes = [self._heartbeats, self._dumps, self._warnings]
            ready = select.select(pipes, [], [], TICK_S)[0]
            if self._heartbeats in ready and not self._take_heartbeats():
                self._report_end()
                return
            self._take_dump()
            signals = os.read(self._warnings, 64) if self._warnings in ready else b""
            if signal.SIGTSTP in signals and self._load_reporter():
                self._reporter.suspension(self._known)
            if not ready:
                self._dump_if_starved(overslept=time.monotonic() - asleep_at > 1.5 * TICK_S)
                self._report_silence()
                # Capped, because a suspended job's witness sleeps too.
                self._silent_s += min(time.monotonic() - asleep_at, 2 * TICK_S)
        self._see_out(status=None)

    def _take_heartbeats(self) -> bool:
        data = os.read(self._heartbeats, 65536)
        if not data:
            return False
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._known.update(json.loads(line))
        number, pids = self._known.pop("workers", (0, []))
        if pids and self._load_reporter():
            self._reporter.answer(number, pids, self._answers)
        if "faults" in self._known and self._load_reporter():
            self._reporter.orders.hear_of_faults(self._known, *self._known.pop("faults"))
        self._silent_s, self._starved_ticks = 0.0, 0
        self._dump = self._dump[self._dump.find(b"Fatal") :] if b"Fatal" in self._dump else b""
        self._oom_kills = [*self._oom_kills[-4:], count_oom_kills()]
        return True

    def _take_dump(self) -> None:
        try:
            while data := os.read(self._dumps, 65536):
                self._dump = (self._dump + data)[-MAX_DUMP_BYTES:]
        except BlockingIOError:
            pass

    def _dump_if_starved(self, overslept: bool) -> None:
        """Time spent suspended does not count: such a rank is about to run Python again."""
        is_suspended = overslept or self._state() in ("T", "t")
        self._starved_ticks = 0 if is_suspended else self._starved_ticks + 1
        wanted = self._starved_ticks == TICKS_TO_DUMP and not self._known.get("exiting")
        if wanted and (target := self._known.get("for_a_dump")):
            with contextlib.suppress(OSError):
                os.stat(f"/proc/{self._pid}/task/{target[0]}")
                os.kill(*target)  # Linux hands it to the thread that has this id

    def _report_silence(self) -> None:
        silent_s = self._silent_s + TICK_S
        if silent_s >= SILENCE_S and not self._known.get("exiting") and self._load_reporter():
            self._reporter.silence(self._known, self._state(), silent_s, self._dump)

    def _state(self) -> str:
        state = (read_stat(self._pid) or ["?"])[0]
        is_our_stop = self._reporter is not None and self._reporter.native.may_have_stopped_it
        return "S" if state == "t" and is_our_stop else state

    def _report_end(self) -> None:
        stat = read_stat(self._pid)  # first of all: the parent is about to reap it
        status = int(stat[49]) if len(stat) > 49 else None
        self._take_dump()
        has_hung_up = time.monotonic() - self._terminal_seen_at < HANGUP_S and not os.isatty(2)
        if status is None and has_hung_up and not self._known.get("exiting"):
            status = signal.SIGHUP  # it was reaped too quickly for us to read that
        if (status or not self._known.get("exiting")) and self._load_reporter():
            before, after = self._oom_kills[0], count_oom_kills()
            oom_kills = None if before is None or after is None else after - before
            page = b"" if self._last_call is None else os.pread(self._last_call, 2**16, 0)
            self._reporter.end(self._known, status, oom_kills, self._dump, page)
        self._see_out(status)

    def _see_out(self, status: int | None) -> None:
        if self._known.get("settings", {}).get("on_fault") and self._load_reporter():
            is_orderly = self._known.get("exiting") and not (status or self._known.get("failed"))
            was_stopped = status in (signal.SIGINT, signal.SIGTERM)
            self._reporter.orders.see_out(self._known, not (is_orderly or was_stopped))

    def _load_reporter(self) -> bool:
        if self._reporter is None and "path" in self._known:
            sys.path += self._known["path"]
            from stallwatch._witness.reporter import Reporter

            self._reporter = Reporter(self._pid)
        return self._reporter is not None


if __name__ == "__main__":
    # Slurm signals every process of a step. A rank may handle these and go on, and so must we.
    for meant_for_the_rank in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
        signal.signal(meant_for_the_rank, lambda *_: None)  # SIG_IGN would pass to our children
    # Forked once more, so that a job which waits for its children does not find this one.
    if os.fork() == 0:
        Witness(*map(int, sys.argv[1:])).watch()
    os._exit(0)
