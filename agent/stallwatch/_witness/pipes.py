"""The rank's side: starts the witness, and tells it every second that Python still runs."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import threading
from typing import Any

import msgspec

from stallwatch._core.wire import Ack, Hello
from stallwatch._probes.timeline import timeline
from stallwatch._secrets import known_secrets
from stallwatch._settings import Settings
from stallwatch._watchdog.stacks import is_own
from stallwatch._witness.handlers import DUMP_SIGNAL, handlers
from stallwatch._witness.last_call import last_call
from stallwatch._witness.workers import Workers

_SCRIPT = os.path.join(os.path.dirname(__file__), "process.py")
_INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class WitnessPipes:
    def __init__(self, settings: Settings, origin: float, output: int | None = None) -> None:
        """``output`` is the descriptor of the output's mirror, and is closed here."""
        heartbeats_out, self._heartbeats = os.pipe()
        dumps_out, self._dumps = os.pipe()
        answers_out, answers_in = os.pipe()
        self.workers = Workers(answers_out, settings.allows("native"))
        arguments = [heartbeats_out, dumps_out, answers_in, *filter(None, [last_call.share()])]
        inherited = [*arguments, *filter(None, [output])]
        self._open = True
        self._said: dict[str, object] = {}
        self._unsent = b""
        self._writing = threading.Lock()
        for descriptor in (self._heartbeats, self._dumps):
            os.set_blocking(descriptor, False)
        try:
            self._starter = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    _SCRIPT,
                    *map(str, (os.getpid(), *arguments)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=inherited,
                cwd="/",
                start_new_session=True,  # launchers signal whole process groups
            )
        finally:
            for descriptor in inherited:
                os.close(descriptor)
        handlers.install(self._dumps)
        path = [_INSTALL_FOLDER, *(os.path.abspath(entry) for entry in reversed(sys.path))]
        self._introduction = {
            "path": path,
            "origin": origin,
            "output": output,
            "settings": dataclasses.asdict(settings),
            "directory": os.path.realpath("/proc/self/cwd") if settings.on_fault else None,
        }

    def beat(self, hello: Hello, agent_thread: int | None) -> None:
        """The signal for a dump goes to ``agent_thread``, so it interrupts no call of the job's."""
        self._starter.poll()
        is_ours = handlers.dumps_on_signal and signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL
        self._say(
            hello=msgspec.to_builtins(msgspec.structs.replace(hello, at_s=0.0)),
            training_thread=timeline.thread,
            own_threads=[thread.ident for thread in threading.enumerate() if is_own(thread)],
            for_a_dump=[agent_thread, DUMP_SIGNAL] if is_ours and agent_thread else None,
            workers=self.workers.question,
            secrets=known_secrets(),
            **self._introduction,
        )

    def pass_on(self, ack: Ack) -> None:
        """What the witness needs in order to run the `--on-fault` command."""
        news = [ack.faults, ack.hang.finding_id if ack.hang else None]
        if news != self._said.get("faults", [0, None]):
            self._say(faults=news)

    def finish(self, process_exits: bool, has_failed: bool = False) -> None:
        """At exit the witness stays, to see whether the process then dies in its clean-up."""
        self._say(exiting=True, dismissed=not process_exits, failed=has_failed)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._starter.wait(0.1)
        if not process_exits:
            self.close()

    def close(self) -> None:
        """Also in a forked child, whose copy of the pipe would hide the rank's death."""
        if self._open:
            self._open = False
            handlers.remove()
            os.close(self._heartbeats)
            os.close(self._dumps)
            self.workers.close()

    def _say(self, **facts: Any) -> None:
        with self._writing:
            news = {name: fact for name, fact in facts.items() if self._said.get(name) != fact}
            self._said.update(news)
            if news or not self._unsent:
                self._unsent += json.dumps(news).encode() + b"\n"
            # A job may have restored SIGPIPE's default, so never write to a witness that is gone.
            if self._open and not _is_broken(self._heartbeats):
                with contextlib.suppress(OSError):
                    self._unsent = self._unsent[os.write(self._heartbeats, self._unsent) :]


def _is_broken(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, 0)
    return bool(poller.poll(0))
