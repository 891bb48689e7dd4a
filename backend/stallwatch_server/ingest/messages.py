"""Reading an agent's messages, at a pace that leaves room for the others, and answering them."""

from __future__ import annotations

import asyncio
import contextlib
import time

import msgspec
from fastapi import WebSocket, WebSocketDisconnect, status

from stallwatch._core import wire
from stallwatch_server import clock
from stallwatch_server.services import Services
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.records.deletion import DeletedError, delete_stray
from stallwatch_server.store.stalls import decode_stall
from stallwatch_server.store.team.tokens import Token

MAX_BYTES_PER_S = 4 * 2**20
MAX_MESSAGES_PER_S = 500
MAX_TABLES_PER_S = 4000
BURST_S = 0.5

Message = wire.Hello | wire.Batch | wire.Bundle | wire.Replay | wire.FaultQuery


class _AnyOpening(msgspec.Struct):
    """The one field that every version of the protocol shares."""

    protocol: int = wire.PROTOCOL


class Inbox:
    """A sender that exceeds a rate is not refused, only read more slowly."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._paid_until = 0.0
        self.processes = 1

    async def receive(self) -> Message:
        if (debt_s := self._paid_until - time.monotonic() - BURST_S) > 0:
            await asyncio.sleep(debt_s)
        try:
            event = await self._socket.receive()
        except RuntimeError:  # as in send
            raise WebSocketDisconnect from None
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(event.get("code", status.WS_1006_ABNORMAL_CLOSURE))
        if (payload := event.get("bytes")) is None:
            raise RefusedError(
                "malformed message: expected MessagePack in a binary frame, got text"
            )
        message = decode(payload)
        cost_s = max(
            len(payload) / MAX_BYTES_PER_S,
            1 / MAX_MESSAGES_PER_S,
            _count_tables(message) / MAX_TABLES_PER_S,
        )
        self._paid_until = max(self._paid_until, time.monotonic()) + cost_s / self.processes
        return message


def decode(payload: bytes) -> Message:
    try:
        message: Message = wire.decode_from_agent(payload)
        for part in message.parts if isinstance(message, wire.Bundle) else ():
            if part.stall is not None:
                decode_stall(part.stall)  # only to check it
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            check_protocol(msgspec.msgpack.decode(payload, type=_AnyOpening).protocol)
        raise RefusedError(f"malformed message: {error}") from None
    return message


def _count_tables(message: Message) -> int:
    if isinstance(message, wire.Bundle):
        return sum(1 + len(part.tables) + len(part.batch.tables) for part in message.parts)
    if isinstance(message, wire.Replay):
        return sum(len(batch.tables) for part in message.parts for batch in part.batches)
    return len(message.tables) if isinstance(message, wire.Batch) else 0


def check_protocol(protocol: int) -> None:
    if protocol != wire.PROTOCOL:
        raise RefusedError(
            f"this server speaks protocol {wire.PROTOCOL}, not {protocol}; upgrade the server"
        )


def check_hello(hello: wire.Hello, token: Token) -> None:
    check_protocol(hello.protocol)
    if not token.covers(hello.identity.project):
        raise RefusedError(
            f"the token is for {' or '.join(map(repr, sorted(token.projects or ())))}, "
            f"not for the project {hello.identity.project!r}; set STALLWATCH_PROJECT"
        )


async def refusal_for(
    server: Services, error: RefusedError, process_id: str | None = None
) -> wire.Refusal:
    refusal = wire.Refusal(wire.clip(str(error), wire.MAX_LINE_CHARS), error.retry, process_id)
    if isinstance(error, DeletedError):
        now = clock.now()
        if (stray := error.stray) is not None:  # here, as the refused write was rolled back
            await server.write(lambda connection: delete_stray(connection, stray, now))
        refusal.deleted_ago_s = max(now - (error.deleted_at or now), 0.0)
    return refusal


async def send(socket: WebSocket, message: msgspec.Struct) -> None:
    try:
        await socket.send_bytes(wire.encode(message))
    except RuntimeError:  # Starlette's way to say that the peer has closed
        raise WebSocketDisconnect from None
