"""`--on-fault`: gives each hang, crash and hardware fault to the site's command, once on a node.

The server supplies only what goes to the command's stdin. `stallwatch run` starts the command, or
where a node has none, a witness does: a rank's own child would count as a sign of its life.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stallwatch._core import wire
from stallwatch._core.addresses import PREFIX
from stallwatch._core.errors.blame import LONGEST_WAIT_S
from stallwatch._guard import note, start_thread
from stallwatch._link.connection import FAILURES, RefusedError, open_connection, receive
from stallwatch._monitor.identity import GENERATED_RUN_ID
from stallwatch._monitor.switches import BOOT_FOLDER
from stallwatch._secrets import redacted
from stallwatch._settings import Settings
from stallwatch._telemetry.claims import Claims

COMMAND_LIMIT_S = 30.0
ANSWER_LIMIT_S = 5.0
VERDICT_LIMIT_S = 2 * LONGEST_WAIT_S  # for the server to say why a job has failed
QUEUE_LIMIT_S = 4 * COMMAND_LIMIT_S  # for the commands of earlier faults
LAST_ANSWER_S = 0.5  # for a question that is under way when the job ends
_QUEUED = "queued hangs"  # claimed by a process that has heard of one, until its command has run
_POLL_S = 0.5
_STDERR = 2


def _record_of(finding_id: str) -> Path:
    """Made by the process that starts the command, and filled when that has ended."""
    name = repr((os.getuid(), os.uname().nodename, finding_id)).encode()
    # Not by TMPDIR, on which a node's processes may disagree.
    shared = (folder for folder in ("/tmp", "/dev/shm") if os.access(folder, os.W_OK))
    folder = next(shared, None) or tempfile.gettempdir()
    return Path(folder, f"stallwatch-fault-{hashlib.sha256(name).hexdigest()[:24]}")


def await_command(finding_id: str) -> None:
    """Until the command has ended on this node, whoever starts it, or for a bounded time."""
    began_at = queued_until = time.monotonic()
    while True:
        limit_s = ANSWER_LIMIT_S
        try:
            if _record_of(finding_id).stat().st_size:
                return
            limit_s += COMMAND_LIMIT_S
        except OSError:
            if Claims(_QUEUED).is_taken(finding_id):
                queued_until = min(time.monotonic(), began_at + QUEUE_LIMIT_S)
        if time.monotonic() - queued_until > limit_s:
            return
        time.sleep(0.05)


def _environment() -> dict[str, str]:
    """The command is no part of the job, and a job that it submits is monitored like any other."""
    ours = (f"_{PREFIX}", f"OMPI_{PREFIX}")
    own = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    if GENERATED_RUN_ID in os.environ:
        own.pop(f"{PREFIX}RUN_ID", None)
    if BOOT_FOLDER in (path := own.get("PYTHONPATH", "").split(os.pathsep)):
        own["PYTHONPATH"] = os.pathsep.join(folder for folder in path if folder != BOOT_FOLDER)
    return own


class FaultCommand:
    def __init__(
        self, settings: Settings, hello: Callable[[], wire.Hello], directory: str | None = None
    ) -> None:
        self._settings, self._hello, self._directory = settings, hello, directory
        self._heard: list[str] = []
        self._news: object = (0, None)
        self._one_at_a_time = threading.Lock()
        self._running: subprocess.Popen[bytes] | None = None
        self._threads: list[threading.Thread] = []
        self._has_warned = self._is_server_too_old = self._has_fault_in_hand = False

    def take(self, faults: int, hang_id: str | None) -> None:
        """From an acknowledgement. Never blocks."""
        if (faults, hang_id) != self._news:
            self._news = faults, hang_id
            alive = [thread for thread in self._threads if thread.is_alive()]
            self._threads = [*alive, start_thread("on-fault", lambda: self._queue(hang_id))]

    def see_out(self, has_failed: bool) -> None:
        """At the end of a job. Waits for commands, and for the server to explain a failure."""
        deadline = time.monotonic() + (VERDICT_LIMIT_S if has_failed else LAST_ANSWER_S)
        threads = list(self._threads)
        if has_failed:
            threads.append(start_thread("on-fault", partial(self._await_verdict, deadline)))
        while any(thread.is_alive() for thread in threads):
            if self._has_fault_in_hand:
                deadline = max(deadline, time.monotonic() + LAST_ANSWER_S)
            elif time.monotonic() > deadline:
                return
            time.sleep(0.02)

    def abort(self) -> None:
        if (running := self._running) is not None:
            with contextlib.suppress(OSError):
                os.killpg(running.pid, signal.SIGKILL)

    def _await_verdict(self, deadline: float) -> None:
        while self._catch_up() and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _queue(self, hang_id: str | None) -> None:
        with contextlib.closing(Claims(_QUEUED)) as claims:
            if hang_id is not None:
                claims.take(hang_id)
            self._catch_up()

    def _catch_up(self) -> bool:
        """True if the server has found no end to the attempt so far."""
        with self._one_at_a_time:
            while (answer := self._ask()) is not None:
                new = [fault for fault in answer.faults if fault.finding_id not in self._heard]
                if not new:
                    return not answer.explains_end
                self._has_fault_in_hand = True
                try:
                    for fault in new:
                        self._heard.append(fault.finding_id)
                        self._run_once(fault)
                finally:
                    self._has_fault_in_hand = False
            self._news = None  # so that the next acknowledgement brings another try
            return False

    def _ask(self) -> wire.Faults | None:
        if self._settings.server is None or self._is_server_too_old:
            return None
        question = wire.FaultQuery(redacted(self._hello()), self._heard[-wire.MAX_FAULTS :])
        try:
            with open_connection(self._settings.server, self._settings) as connection:
                connection.send(wire.encode(question))
                return receive(connection, wire.Faults, ANSWER_LIMIT_S)
        except FAILURES as error:
            self._is_server_too_old = isinstance(error, RefusedError) and "malformed" in str(error)
            if not self._has_warned:
                self._has_warned = True
                why = "it is too old for that" if self._is_server_too_old else error
                note(f"--on-fault cannot get findings from {self._settings.server} ({why})")
            return None

    def _run_once(self, fault: wire.Fault) -> None:
        try:
            record = _record_of(fault.finding_id)
            record.touch(0o600, exist_ok=False)
        except FileExistsError:
            await_command(fault.finding_id)
        except OSError:  # twice is better than never
            self._run(fault)
        else:
            self._run(fault)
            with contextlib.suppress(OSError):
                record.write_text("done")

    def _run(self, fault: wire.Fault) -> None:
        try:
            # In a session of its own: launchers signal whole groups, and so does the time limit.
            self._running = running = subprocess.Popen(
                str(self._settings.on_fault),
                shell=True,
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                cwd=self._directory,
                env=_environment(),
                start_new_session=True,
            )
            running.communicate(fault.json + b"\n", COMMAND_LIMIT_S)
        except subprocess.TimeoutExpired:
            self.abort()
            start_thread("on-fault", running.wait)
            note(f"the --on-fault command was ended, since it took over {COMMAND_LIMIT_S:.0f} s")
        except OSError as error:
            note(f"cannot start the --on-fault command: {error.strerror}")
        else:
            if running.returncode:
                note(f"the --on-fault command failed with exit code {running.returncode}")
        finally:
            self._running = None
