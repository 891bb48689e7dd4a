"""What the witness says, to the server and on stderr."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any

import msgspec

from stallwatch._core import limits, wire
from stallwatch._core.stacks import format_threads, phase_of
from stallwatch._guard import guarded, note, start_thread
from stallwatch._link.connection import FAILURES, open_connection, receive, says_deleted
from stallwatch._output.output import last_words
from stallwatch._secrets import learn_secrets, redacted
from stallwatch._settings import Settings
from stallwatch._spool.spool import Spool
from stallwatch._watchdog.life import Activity, children_of, cpu_s
from stallwatch._witness import dumps
from stallwatch._witness.captures import NativeStack, answer_in_background
from stallwatch._witness.last_call import call_in
from stallwatch._witness.orders import Orders
from stallwatch._witness.workers import TURNED_OFF

SEND_LIMIT_S = 1.5
_STOPPED, _IN_A_DEBUGGER = "T", "t"


class Reporter:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._activity = Activity()
        self._lifeless_from_s = self._last_silent_s = 0.0
        self._printed = False
        self._spool: Spool | None = None
        self.native = NativeStack(pid)
        self.orders = Orders(pid, _hello, self._send_batch)

    answer = staticmethod(answer_in_background)

    def silence(self, known: dict[str, Any], state: str, silent_s: float, dump: bytes) -> None:
        if silent_s <= self._last_silent_s:  # a new silence
            self._lifeless_from_s, self._printed = 0.0, False
            self.native.begin_anew()
        self._last_silent_s = silent_s
        shows_life = state == _IN_A_DEBUGGER or self._is_active()
        if shows_life:
            self._lifeless_from_s = silent_s
        testimony = wire.Testimony(
            wire.SUSPENDED if state in (_STOPPED, _IN_A_DEBUGGER) else "frozen",
            silent_s - self._lifeless_from_s,
            _threads(known, dump.decode(errors="replace")),
            shows_life=shows_life,
        )
        if not Settings(**known["settings"]).allows("native"):
            testimony.native_unread = TURNED_OFF
        elif testimony.condition == "frozen":  # early enough to be in the verdict
            self.native.add_to(testimony, after_s=_limit_s(known, testimony) / 2)
        self._print_if_frozen(known, testimony)
        if (ack := self._send(known, testimony)) is not None:
            self.orders.take(known, ack)

    def suspension(self, known: dict[str, Any]) -> None:
        self._send(known, wire.Testimony(wire.SUSPENDED))

    def end(
        self, known: dict[str, Any], status: int | None, kills: int | None, dump: bytes, page: bytes
    ) -> None:
        _, fatal, rest = dump.decode(errors="replace").partition(dumps.FATAL)
        testimony = wire.Testimony("gone", signal=dumps.fatal_signal(fatal + rest), oom_kills=kills)
        testimony.last_call = call_in(page)
        if fatal:
            testimony.threads = _threads(known, fatal + rest)
            rank = known["hello"]["identity"].get("rank", 0)
            what = testimony.signal or rest.partition("\n")[0]
            note(f"rank {rank} died of {what}\n{format_threads(redacted(testimony.threads))}")
        if status is not None and os.WIFSIGNALED(status):
            with contextlib.suppress(ValueError):
                testimony.signal = signal.Signals(os.WTERMSIG(status)).name
        elif status is not None and testimony.signal is None:
            testimony.exit_code = os.WEXITSTATUS(status)
        self._send(known, testimony)

    def _send(self, known: dict[str, Any], testimony: wire.Testimony) -> wire.Ack | None:
        learn_secrets(known.get("secrets", ()))
        words = known.get("output") and guarded(last_words)(known["output"], known["origin"])
        batch = wire.Batch(_hello(known).at_s, testimony=testimony, unsettled=words)
        return self._send_batch(known, redacted(batch))

    def _send_batch(self, known: dict[str, Any], batch: wire.Batch) -> wire.Ack | None:
        settings = Settings(**known["settings"])
        if settings.server and (ack := _deliver(settings, _hello(known), batch)):
            return ack
        if self._spool is None:
            self._spool = Spool(settings, lambda: _hello(known), prefix="witness-")
        with contextlib.suppress(OSError):  # the rank has warned of that
            self._spool.append(0, wire.encode(batch), tuple)
        return None

    def _is_active(self) -> bool:
        children = children_of(self._pid)
        io_files = [Path(f"/proc/{pid}/io") for pid in (self._pid, *(c.pid for c in children))]
        return self._activity.rose(time.monotonic(), io_files, sum(map(cpu_s, children)))

    def _print_if_frozen(self, known: dict[str, Any], testimony: wire.Testimony) -> None:
        limit_s = _limit_s(known, testimony)
        if testimony.condition == "frozen" and testimony.for_s >= limit_s and not self._printed:
            self._printed = True
            note(
                f"rank {known['hello']['identity'].get('rank', 0)} has run no Python for "
                f"{testimony.for_s:.0f} s: native code holds the GIL\n"
                + format_threads(redacted(testimony.threads))
            )


def _limit_s(known: dict[str, Any], testimony: wire.Testimony) -> float:
    limit_s: float = known["settings"]["stall_after"] or limits.DEFAULT_STALL_AFTER_S
    return limit_s if phase_of(testimony.threads) else limit_s * limits.PATIENT_FACTOR


def _threads(known: dict[str, Any], dump: str) -> list[wire.Thread]:
    return dumps.read_threads(dump, known.get("training_thread"), known.get("own_threads", ()))


def _hello(known: dict[str, Any]) -> wire.Hello:
    hello = msgspec.convert(known["hello"], wire.Hello)
    hello.at_s = time.monotonic() - known["origin"]  # one clock serves all of a host's processes
    return redacted(hello)


def _deliver(settings: Settings, hello: wire.Hello, batch: wire.Batch) -> wire.Ack | None:
    acks: list[wire.Ack] = []

    def exchange() -> None:
        try:
            with open_connection(str(settings.server), settings) as connection:
                connection.send(wire.encode(hello))
                receive(connection, wire.Welcome, SEND_LIMIT_S)
                connection.send(wire.encode(batch))
                acks.append(receive(connection, wire.Ack, SEND_LIMIT_S))
        except FAILURES as error:
            if says_deleted(error):  # there is nothing to keep
                acks.append(wire.Ack(0))

    start_thread("testimony", exchange).join(SEND_LIMIT_S)
    return next(iter(acks), None)
