"""Decodes the reports of stalled ranks. Most ranks of a hung job say the same, and share it."""

from __future__ import annotations

import functools
from typing import Any

import msgspec

from stallwatch._core import wire

_SHARED = {
    name: msgspec.msgpack.Decoder(type_).decode
    for name, type_ in (("threads", wire.Threads), ("groups", list[wire.Group]))
}
_LONGEST_KEPT_BYTES = 2**16
_fields_of = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.msgpack.Decoder(wire.Stall).decode
_EMPTY_LIST = msgspec.Raw(wire.encode([]))


@functools.lru_cache(maxsize=256)
def _kept(name: str, part: bytes) -> Any:
    return _SHARED[name](part)


def decode_stall(body: bytes) -> wire.Stall:
    fields = _fields_of(body)
    stall = _decode(wire.encode(fields | dict.fromkeys(_SHARED, _EMPTY_LIST)))
    for name, decode in _SHARED.items():
        part = bytes(fields.get(name, _EMPTY_LIST))
        setattr(stall, name, decode(part) if len(part) > _LONGEST_KEPT_BYTES else _kept(name, part))
    return stall
