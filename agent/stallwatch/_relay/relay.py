"""The relay's side: a thread for each channel, until the last one has closed."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from typing import Any

import msgspec

from stallwatch._core import wire
from stallwatch._guard import start_thread
from stallwatch._link.connection import FAILURES
from stallwatch._relay.channel import (
    SILENCE_LIMIT_S,
    STILL_HERE,
    STILL_HERE_EVERY_S,
    Channel,
    GpuQuery,
)
from stallwatch._relay.uplink import Member, Uplink
from stallwatch._settings import Settings
from stallwatch._telemetry import nvml

LAST_WORDS_S = 5.0  # for those of ranks that could not wait for their acknowledgement
_decode = msgspec.msgpack.Decoder(wire.Hello | wire.Batch | GpuQuery).decode


def serve(descriptor: int, settings: dict[str, Any]) -> None:
    with socket.socket(fileno=descriptor) as listener:
        relay = _Relay(Settings(**settings))
        relay.admit(listener.accept()[0])  # the rank that started it is waiting already
        start_thread("door", functools.partial(relay.keep_door, listener))
        relay.run()


class _Relay:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._channels: set[Channel] = set()
        self._members: set[Member] = set()
        self._deserted = threading.Event()
        self._uplink: Uplink | None = None
        self._connecting = threading.Lock()

    def keep_door(self, listener: socket.socket) -> None:
        while True:
            self.admit(listener.accept()[0])

    def admit(self, connected: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connected.settimeout(SILENCE_LIMIT_S / 4)  # a frozen rank must not hold up the others
            self._channels.add(channel := Channel(connected))
            start_thread("rank", functools.partial(self._attend, channel))

    def run(self) -> None:
        while self._channels:
            self._deserted.wait(STILL_HERE_EVERY_S)
            self._deserted.clear()
            for member in self._members.copy():
                if member.is_owed_an_answer:
                    member.tell(STILL_HERE)
        deadline = time.monotonic() + LAST_WORDS_S
        while self._uplink and self._uplink.is_busy and time.monotonic() < deadline:
            time.sleep(0.02)

    def _attend(self, channel: Channel) -> None:
        try:
            with contextlib.suppress(*FAILURES, msgspec.DecodeError):  # the rank goes its own way
                channel.send(STILL_HERE)
                first = _decode(channel.next_message())
                if isinstance(first, GpuQuery):
                    _read_gpu(channel, first)
                elif isinstance(first, wire.Hello):
                    self._carry(channel, first)
        finally:
            channel.close()
            self._channels.discard(channel)
            if not self._channels:
                self._deserted.set()

    def _carry(self, channel: Channel, hello: wire.Hello) -> None:
        self._members.add(member := Member(channel, hello))
        try:
            with self._connecting:
                if self._uplink is None or self._uplink.may_be_replaced:
                    self._uplink = Uplink(self._settings)
                uplink = self._uplink
                uplink.introduce(member)
            while isinstance(batch := _decode(payload := channel.next_message()), wire.Batch):
                uplink.take(member, batch, len(payload))
        finally:
            member.has_left = True
            self._members.discard(member)


def _read_gpu(channel: Channel, query: GpuQuery) -> None:
    device: nvml.Device | None = None
    with contextlib.suppress(nvml.NoDriverError, nvml.OutOfReachError):
        # Under some schedulers each rank sees other GPUs.
        for device in nvml.open_devices()[query.index : query.index + 1]:
            device.open()
    while device is not None and device.uuid == query.uuid:
        channel.send(wire.encode(device.measure()))
        channel.next_message()
