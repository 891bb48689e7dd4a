"""Messages between a rank and its relay, over a Unix socket: each is a length, then its bytes."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct

import msgspec

from stallwatch._core.wire import MAX_MESSAGE_BYTES

STILL_HERE = b""  # from the relay: as a greeting, and while the server's answer is out
STILL_HERE_EVERY_S, SILENCE_LIMIT_S = 0.5, 2.0
_LENGTH, _CREDENTIALS = struct.Struct("<I"), struct.Struct("iII")


class GpuQuery(msgspec.Struct, tag="gpu"):
    """In place of a hello. Each is answered by a measurement, unless the GPU is out of reach."""

    index: int
    uuid: str


class Channel:
    """Its ``send`` and ``recv`` are those of a websocket."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._unread, self._silent_s = connected, bytearray(), 0.0
        peer = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] != os.geteuid():  # anybody may take or call the address
            connected.close()
            raise PermissionError("the other end of the relay's socket is another user's")

    @classmethod
    def to(cls, address: str) -> Channel:
        own = socket.socket(socket.AF_UNIX)
        try:
            own.settimeout(SILENCE_LIMIT_S)
            own.connect(address)
        except OSError:
            own.close()
            raise
        return cls(own)

    def send(self, payload: bytes) -> None:
        # A job may have restored SIGPIPE's default.
        self._socket.sendall(_LENGTH.pack(len(payload)) + payload, socket.MSG_NOSIGNAL)

    def recv(self, limit_s: float) -> bytes:
        """The relay's next answer. If it has been silent for too long, it counts as gone."""
        try:
            payload = self.next_message(limit_s)
        except TimeoutError:
            # Counted, not read from the clock, which also runs while a job is suspended.
            self._silent_s += limit_s
            if self._silent_s >= SILENCE_LIMIT_S:
                raise ConnectionError("the relay does not answer") from None
            raise
        self._silent_s = 0.0
        if payload == STILL_HERE:
            raise TimeoutError
        return payload

    def next_message(self, limit_s: float | None = None) -> bytes:
        while (end := self._end_of_first()) > len(self._unread):
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            if not poller.poll(None if limit_s is None else 1000 * limit_s):
                raise TimeoutError
            if not (data := self._socket.recv(2**16)):
                raise ConnectionError("the other end has closed")
            self._unread += data
        payload = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        return payload

    def hang_up(self) -> None:
        """From any thread, and for the copies in forked children too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()

    def _end_of_first(self) -> int:
        if len(self._unread) < _LENGTH.size:
            return _LENGTH.size
        if (size := int(_LENGTH.unpack_from(self._unread)[0])) > MAX_MESSAGE_BYTES:
            raise ConnectionError("a message is too long")
        return _LENGTH.size + size
