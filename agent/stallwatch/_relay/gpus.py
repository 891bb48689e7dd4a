"""Has the relay read a GPU, so that the driver's calls take no time from a rank."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import msgspec

from stallwatch._core import wire
from stallwatch._relay.channel import SILENCE_LIMIT_S, STILL_HERE, Channel, GpuQuery
from stallwatch._telemetry.nvml import Device, Measurement

_decode = msgspec.msgpack.Decoder(Measurement).decode


class RelayedGpu:
    def __init__(self, device: Device, relay_address: Callable[[], str | None]) -> None:
        self._device, self._relay_address = device, relay_address
        self._channel: Channel | None = None
        self._has_failed = False  # the rank then reads it for as long as that relay is there

    def measure(self) -> Measurement:
        if (address := self._relay_address()) is None:
            self._has_failed = False
            self.close()
        elif not self._has_failed:
            with contextlib.suppress(OSError, ValueError):  # the latter if closed meanwhile
                return self._ask(address)
            self._has_failed = True
            self.close()
        return self._device.measure()

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _ask(self, address: str) -> Measurement:
        self._channel = channel = self._channel or Channel.to(address)
        channel.send(wire.encode(GpuQuery(self._device.index, self._device.uuid)))
        while (answer := channel.next_message(SILENCE_LIMIT_S)) == STILL_HERE:
            pass
        return _decode(answer)
