"""What a witness does for `--on-hang` and `--on-fault`, where its rank cannot."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

from stallwatch._core import wire
from stallwatch._monitor import on_fault, verdicts
from stallwatch._monitor.switches import UNDER_RUN
from stallwatch._settings import Settings
from stallwatch._telemetry.claims import fault_runners

Known = dict[str, Any]  # what the rank has told its witness


class Orders:
    def __init__(
        self,
        pid: int,
        hello: Callable[[Known], wire.Hello],
        send: Callable[[Known, wire.Batch], object],
    ) -> None:
        self._pid, self._hello, self._send = pid, hello, send
        self._command: on_fault.FaultCommand | None = None
        self._awaited_id: str | None = None

    def take(self, known: Known, ack: wire.Ack) -> None:
        """The answer to a testimony that the rank is frozen or suspended."""
        settings, under_run = Settings(**known["settings"]), UNDER_RUN in os.environ
        self.hear_of_faults(known, ack.faults, ack.hang.finding_id if ack.hang else None)
        if ack.hang is None or not verdicts.ends_itself(settings, under_run):
            return
        if settings.on_hang == "restart" and self._hello(known).identity.only_launches:
            return
        if settings.on_fault and self._awaited_id != ack.hang.finding_id:
            self._awaited_id = ack.hang.finding_id
            on_fault.await_command(ack.hang.finding_id)
            return  # the next answer says whether the hang has outlasted the wait
        if settings.on_hang == "restart":
            verdicts.announce_restart(ack.hang, under_run)
        self._send(known, wire.Batch(self._hello(known).at_s, ending=verdicts.ended_on_hang()))
        verdicts.kill_children(self._pid)
        with contextlib.suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)

    def hear_of_faults(self, known: Known, faults: int, hang_id: str | None) -> None:
        if command := self._own_command(known):
            command.take(faults, hang_id)

    def see_out(self, known: Known, has_failed: bool) -> None:
        if command := self._own_command(known):
            command.see_out(has_failed)

    def _own_command(self, known: Known) -> on_fault.FaultCommand | None:
        """None also where this node's `stallwatch run` sees to it."""
        settings = Settings(**known["settings"])
        is_ours = settings.on_fault and not fault_runners.is_taken(os.getenv(UNDER_RUN, ""))
        if self._command is None and is_ours:
            directory = known["directory"]
            self._command = on_fault.FaultCommand(settings, lambda: self._hello(known), directory)
        return self._command
