"""Delivers batches in order, and again after a reconnect, until they are acknowledged."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable

from stallwatch._core import pacing, wire
from stallwatch._core.addresses import PREFIX
from stallwatch._guard import guarded, note, start_thread
from stallwatch._link.connection import (
    CONNECT_LIMIT_S,
    FAILURES,
    Connection,
    RefusedError,
    is_about_token,
    open_connection,
    receive,
    says_deleted,
)
from stallwatch._link.outbox import Outbox
from stallwatch._relay.channel import Channel
from stallwatch._relay.lease import START_LIMIT_S, Lease
from stallwatch._secrets import redacted
from stallwatch._settings import Settings
from stallwatch._spool.spool import Spool

WINDOW_BATCHES = 64
EXIT_LIMIT_S = 1.5
LAST_WRITE_S = 0.15  # of the time at exit, this much is the spool's
FIRST_RETRY_S = 0.25
LONGEST_RETRY_S = 4.0
WELCOME_POLL_S = 0.05
RELAYED_WELCOME_LIMIT_S = 90  # the relay gives up before that
STEADY_S = 10.0
SILENCE_LIMIT_S = 30.0  # without an acknowledgement, after which a connection counts as dead
_TOPICS = ("server", "refused", "disk", "deleted")  # a job is warned of each once


class Link:
    def __init__(
        self,
        settings: Settings,
        hello: Callable[[], wire.Hello],
        on_ack: Callable[[wire.Ack], object] = lambda ack: None,
        *,
        warn: bool | Callable[[str], bool] = True,  # a function is asked for each topic
        lease: Lease | None = None,
    ) -> None:
        self.connected = False
        self.server_revision = self._welcomes = 0
        self._relay_has_failed = False
        self._settings, self._lease = settings, lease
        self._hello: Callable[[], wire.Hello] = lambda: redacted(hello())
        self._on_ack = on_ack
        self._warns_of = set(_TOPICS if warn else ())
        self._may_warn = warn if callable(warn) else lambda topic: True
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._spool = Spool(settings, self._hello)
        self.outbox = Outbox(self._spool, self._report_disk)
        self._thread = start_thread("link", self._keep_connected) if settings.server else None
        if self._thread is None:
            self.outbox.set_delivering(False)

    @property
    def keeps_up(self) -> bool:
        """Nothing has had to wait so far, which is also true before the first connection."""
        return not self.outbox.is_late

    def send(self, batch: wire.Batch) -> None:
        self.outbox.put(redacted(batch))
        self._wake.set()

    def flush(self, limit_s: float) -> None:
        """Wait, for a bounded time, until everything is acknowledged."""
        deadline = time.monotonic() + limit_s
        while self.outbox and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self, limit_s: float = EXIT_LIMIT_S) -> None:
        """Wait, for a bounded time, until everything is acknowledged or else on disk."""
        deadline = time.monotonic() + limit_s
        self._closing.set()
        self._wake.set()
        if self._thread is not None:
            self._thread.join(max(limit_s - LAST_WRITE_S, 0))
        if self.outbox.close(max(deadline - time.monotonic(), LAST_WRITE_S)):
            self._warn("server", f"{self._unsent_part}; `stallwatch sync` uploads it")

    @property
    def _unsent_part(self) -> str:
        what = f"what {self._settings.server} has not taken" if self._thread else "this run"
        return f"{what} is in {self._spool.root}"

    def _warn(self, topic: str, text: str) -> None:
        if topic in self._warns_of:
            self._warns_of.discard(topic)
            if self._may_warn(topic):
                note(text)

    def _report_disk(self, error: OSError) -> None:
        self._warn(
            "disk",
            f"cannot write to {self._spool.root} ({error.strerror}), so what is unsent when your "
            f"job ends is lost; see {PREFIX}HOME",
        )

    def _report_failure(self, error: Exception, is_final: bool) -> None:
        """An outage passes and a refusal does not, so word of the one never hides the other."""
        topic, reason, outlook, remedy = "server", str(error), " and the agent keeps trying", ""
        if is_about_token(error):
            topic, outlook, remedy = "refused", " unmonitored", ", given a valid token"
            if wire.TOKEN_REVOKED in reason:
                reason = f"the token in {PREFIX}TOKEN was revoked"
        elif is_final:
            topic, outlook = "refused", ""
        self._warn(
            topic,
            f"cannot report to {self._settings.server} ({reason}); your job goes on{outlook}. "
            f"Unsent data waits in {self._spool.root}; `stallwatch sync` uploads what is left "
            f"there{remedy}",
        )
        self._warns_of.discard("server")  # where the data waits has been said

    def _keep_connected(self) -> None:
        retry_s = FIRST_RETRY_S
        while True:
            last_try = self._closing.is_set()
            is_final = self._connect()
            retry_s = FIRST_RETRY_S if self.connected else min(2 * retry_s, LONGEST_RETRY_S)
            self.connected = False
            self.outbox.set_delivering(False)
            if is_final or last_try:
                if self._lease is not None:
                    self._lease.close()
                return
            # The job's seeded generator must not be touched.
            self._closing.wait(retry_s * random.SystemRandom().uniform(0.5, 1))

    @guarded
    def _connect(self) -> bool:
        """True if there is no point in another connection."""
        server = str(self._settings.server)
        try:
            while not self._through_relay():
                with open_connection(server, self._settings) as connection:
                    if self._exchange(connection, until=self._moves_to_relay):
                        break
        except FAILURES as error:
            if says_deleted(error):
                self.outbox.discard()
                self._warn(
                    "deleted", f"this run was deleted on {server}; your job goes on unmonitored"
                )
                return True
            is_final = isinstance(error, RefusedError) and not error.retry
            self._report_failure(error, is_final)
            return is_final
        return True

    def _may_use_relay(self, wait_s: float = 0.0) -> bool:
        is_too_old = self._welcomes and self.server_revision < wire.BUNDLES_REVISION
        if self._lease is None or is_too_old or self._closing.is_set():
            return False
        return self._lease.is_ready(wait_s)

    def _through_relay(self) -> bool:
        """True if all is said. If not, a direct connection takes over, or learns what is wrong."""
        lease = self._lease
        while lease and self._may_use_relay(START_LIMIT_S * lease.is_awaited):
            welcomes, began_at = self._welcomes, time.monotonic()
            with (
                contextlib.suppress(*FAILURES),
                contextlib.closing(Channel.to(str(lease.address))) as channel,
            ):
                return self._exchange(channel, welcome_limit_s=RELAYED_WELCOME_LIMIT_S)
            # A relay that has worked for a while gets another try: its connection may have broken.
            if self._welcomes == welcomes or time.monotonic() - began_at < STEADY_S:
                self._relay_has_failed = True
                break
            self._relay_has_failed = False
            lease.note_success()
            self._closing.wait(FIRST_RETRY_S)
        return False

    def _moves_to_relay(self) -> bool:
        """Asked on a direct connection. That works, so an earlier failure was the relay's own."""
        if self._lease and self._relay_has_failed:
            self._relay_has_failed = False
            self._lease.give_up()
        return self._may_use_relay()

    def _exchange(
        self,
        connection: Connection,
        until: Callable[[], bool] = bool,
        welcome_limit_s: float = CONNECT_LIMIT_S,
    ) -> bool:
        """True if all is said, and False if ``until`` has come true."""
        connection.send(wire.encode(self._hello()))
        welcome = self._await_welcome(connection, welcome_limit_s)
        self._welcomes += 1
        self.connected, self.server_revision = True, welcome.revision
        self.outbox.acknowledge(welcome.acked_seq)
        self.outbox.set_delivering(True)
        sent_seq, overtaken_at, silent_s = welcome.acked_seq, None, 0.0
        said_last = False
        while self.outbox or not self._closing.is_set():
            self._wake.clear()
            now = time.monotonic()
            backlog = self.outbox.last_seq - sent_seq > 1 and len(self.outbox) > WINDOW_BATCHES
            if overtaken_at is None or (backlog and now - overtaken_at > 1):
                overtaken_at = now
                self._send_latest_reports(connection)
            for seq, payload in self.outbox.after(sent_seq, WINDOW_BATCHES):
                connection.send(payload)
                sent_seq = seq
            if self._closing.is_set() and sent_seq < self.outbox.last_seq and not said_last:
                said_last = True  # it must not wait behind a full window
                self._send_latest_reports(connection)
            if self.outbox:
                # Counted, not read from the clock, which also runs while a job is suspended.
                wait_s = 0.05 if backlog or self.outbox.is_late else 0.25
                silent_s = 0.0 if self._take_ack(connection, wait_s) else silent_s + wait_s
                if silent_s > SILENCE_LIMIT_S:
                    raise TimeoutError(f"it has acknowledged nothing for {silent_s:.0f} s")
            elif until():
                return False
            elif not self._closing.is_set():
                self._wake.wait()
        return True

    def _await_welcome(self, connection: Connection, limit_s: float) -> wire.Welcome:
        """A process that is ending says its last word at once: a slow server reads it later."""
        has_spoken = False
        for _ in range(round(limit_s / WELCOME_POLL_S)):
            if self._closing.is_set() and not has_spoken:
                has_spoken = True
                self._send_latest_reports(connection)
            with contextlib.suppress(TimeoutError):
                return receive(connection, wire.Welcome, WELCOME_POLL_S)
        raise TimeoutError(f"it has not answered in {limit_s} s")

    def _send_latest_reports(self, connection: Connection) -> None:
        for payload in self.outbox.latest_reports():
            connection.send(payload)

    def _take_ack(self, connection: Connection, limit_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            ack = receive(connection, wire.Ack, limit_s)
            self._on_ack(ack)  # first: once ``flush`` returns, the answer must have been heard
            self.outbox.acknowledge(ack.seq)
            self.outbox.interval_s = min(ack.interval_s, pacing.LONGEST_INTERVAL_S)
            return True
        return False
