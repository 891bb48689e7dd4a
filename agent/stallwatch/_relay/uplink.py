"""The relay's connection to the server. It keeps nothing: ranks send again what is lost."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

import msgspec

from stallwatch._core import wire
from stallwatch._core.bundles import Bundler
from stallwatch._guard import start_thread
from stallwatch._link.connection import FAILURES, open_connection
from stallwatch._relay.channel import Channel
from stallwatch._settings import Settings

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

GATHER_S = 0.05  # ranks report at the same moment, and the slowest is not waited for longer
BUNDLE_BYTES = 2**19  # of batches; packed, they can be several times as large
ANSWER_LIMIT_S = 60.0  # all the hosts of a large job say hello at once
RETRY_S = 0.2


class Member:
    def __init__(self, channel: Channel, hello: wire.Hello) -> None:
        self.channel, self.hello, self.came_at = channel, hello, time.monotonic()
        self.is_owed_an_answer, self.has_left = True, False
        self.last_seq = 0
        self._telling = threading.Lock()

    def tell(self, payload: bytes) -> None:
        try:
            with self._telling:
                self.channel.send(payload)
        except OSError:
            self.channel.hang_up()


class Uplink:
    """Once it has failed, its members' channels are closed, and a new one has to take its place."""

    def __init__(self, settings: Settings) -> None:
        self._members: dict[str, Member] = {}  # by process id
        self._changed = threading.Condition()
        self._bundler, self._bundled_bytes = Bundler(), 0
        self._heard: set[Member] = set()  # since the last bundle
        self._unanswered_since: float | None = None
        self._failed_at: float | None = None
        self._has_welcomed = threading.Event()
        self._connection: ClientConnection | None = None
        self._settings = settings

    @property
    def may_be_replaced(self) -> bool:
        """Not at once, so that a host's ranks share one try."""
        return self._failed_at is not None and time.monotonic() - self._failed_at > RETRY_S

    @property
    def is_busy(self) -> bool:
        return self._failed_at is None and (bool(self._bundler) or bool(self._unanswered_since))

    def introduce(self, member: Member) -> None:
        """One at a time. The first opens the connection, and the others wait for its welcome."""
        is_first = not self._members
        self._members[member.hello.process_id] = member
        if is_first:
            start_thread("uplink", lambda: self._keep(member))
            if not self._has_welcomed.wait(ANSWER_LIMIT_S):
                self._fail()
        elif self._failed_at is None:
            self._say_hello(member)
        if self._failed_at is not None:
            raise ConnectionError("the server cannot be reached")

    def take(self, member: Member, batch: wire.Batch, size_bytes: int) -> None:
        batch.process_id = member.hello.process_id
        member.last_seq, member.is_owed_an_answer = batch.seq or member.last_seq, True
        with self._changed:
            is_full = len(self._bundler) == wire.MAX_BUNDLED
            if is_full or self._bundled_bytes + size_bytes > BUNDLE_BYTES:
                self._send_bundle()
            self._bundler.add(batch)
            self._bundled_bytes += size_bytes
            self._heard.add(member)
            self._changed.notify()

    def _keep(self, first: Member) -> None:
        try:
            with (
                contextlib.suppress(*FAILURES, msgspec.DecodeError),
                open_connection(str(self._settings.server), self._settings) as self._connection,
            ):
                self._say_hello(first)
                start_thread("bundles", self._send_bundles)
                while self._failed_at is None:
                    self._pass_on_answer(self._connection)
        finally:
            self._fail()

    def _say_hello(self, member: Member) -> None:
        """The server sets the rank's clock by it."""
        at_s = member.hello.at_s + time.monotonic() - member.came_at
        self._send(msgspec.structs.replace(member.hello, at_s=at_s))

    def _send_bundles(self) -> None:
        with contextlib.suppress(*FAILURES), self._changed:
            while self._failed_at is None:
                self._changed.wait_for(lambda: self._bundler or self._failed_at)
                self._changed.wait_for(self._has_all, GATHER_S)
                self._send_bundle()

    def _has_all(self) -> bool:
        return all(one.has_left or one in self._heard for one in list(self._members.values()))

    def _send_bundle(self) -> None:
        if self._bundler:
            self._send(self._bundler.bundle())
        self._bundler, self._bundled_bytes, self._heard = Bundler(), 0, set()

    def _send(self, message: msgspec.Struct) -> None:
        if self._connection is not None:
            self._unanswered_since = self._unanswered_since or time.monotonic()
            self._connection.send(wire.encode(message))

    def _pass_on_answer(self, connection: ClientConnection) -> None:
        try:
            payload = connection.recv(ANSWER_LIMIT_S / 6)
        except TimeoutError:
            since = self._unanswered_since or time.monotonic()
            is_deserted = all(member.has_left for member in list(self._members.values()))
            if is_deserted or time.monotonic() - since > ANSWER_LIMIT_S:
                raise
            return
        self._unanswered_since = None
        message = wire.decode_from_server(payload) if isinstance(payload, bytes) else None
        for answer in message.acks if isinstance(message, wire.Acks) else [message]:
            if (member := self._members.get(getattr(answer, "process_id", ""))) is None:
                raise ConnectionError("the server has refused the connection")
            if isinstance(answer, wire.Welcome):
                if answer.revision < wire.BUNDLES_REVISION:
                    raise ConnectionError("the server takes no bundles")
                self._has_welcomed.set()
            member.is_owed_an_answer = isinstance(answer, wire.Ack) and answer.seq < member.last_seq
            member.tell(wire.encode(answer))

    def _fail(self) -> None:
        self._failed_at = self._failed_at or time.monotonic()
        self._has_welcomed.set()
        for member in list(self._members.values()):
            member.channel.hang_up()
        with self._changed:
            self._changed.notify()
