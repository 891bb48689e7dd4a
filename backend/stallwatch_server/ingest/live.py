"""Running processes: a hello for each, then batches, each acknowledged after its commit."""

from __future__ import annotations

import asyncio
import contextlib
from concurrent.futures import Future

import msgspec
import sqlalchemy as sa
from fastapi import WebSocket, WebSocketDisconnect, status

from stallwatch._core import wire
from stallwatch_server import clock
from stallwatch_server.ingest.messages import Inbox, Message, check_hello, refusal_for, send
from stallwatch_server.services import Services
from stallwatch_server.snapshot import FRESH_S
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.ingest.batches import Delivery, note_closed
from stallwatch_server.store.ingest.packed_batch import PackedBatch, pack_batch
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.team import lockouts
from stallwatch_server.store.team.tokens import Token

MAX_WAITING_BATCHES = 64


class LiveConnection:
    def __init__(self, socket: WebSocket, inbox: Inbox, server: Services, token: Token) -> None:
        self._socket, self._inbox, self._server, self._token = socket, inbox, server, token
        self._keys: dict[str, int] = {}  # by process id
        self._first_id = ""
        self._admitted: set[str] = set()  # with those that wait for their welcome
        self._read_at, self._silent_s = clock.now(), 0.0  # the latter when the connection ended
        self._storing: dict[str, Future[wire.Ack]] = {}  # by process id
        self._waiting: asyncio.Queue[wire.Hello | PackedBatch | Exception] = asyncio.Queue(
            MAX_WAITING_BATCHES
        )

    async def follow(self, first: wire.Hello) -> None:
        self._first_id = first.process_id
        self._admitted.add(first.process_id)
        await self._welcome(first)
        reader = asyncio.create_task(self._read())
        try:
            # In a task of its own, or each batch would resume the framework's whole call chain.
            await asyncio.create_task(self._take_waiting())
        except WebSocketDisconnect as closed:
            if first.role == "launcher":
                await self._note_closed(closed.code)
            raise
        finally:
            reader.cancel()
            self._admitted.clear()
            self._count_processes()

    async def _read(self) -> None:
        try:
            while True:
                item = _packed(await self._inbox.receive())
                self._read_at = clock.now()
                if isinstance(item, PackedBatch) and item.is_urgent:
                    self._server.writer.hurry(self._storing.values())
                await self._waiting.put(item)
        except Exception as error:
            self._silent_s = clock.now() - self._read_at
            await self._waiting.put(error)

    async def _note_closed(self, code: int) -> None:
        """A close right after a message is the peer's. A dead host or network lets it time out."""
        key, now = self._keys.get(self._first_id), clock.now()
        if key is not None and self._silent_s <= FRESH_S and code != status.WS_1012_SERVICE_RESTART:
            await self._server.write(lambda connection: note_closed(connection, key, now))

    async def _take_waiting(self) -> None:
        """One write at a time, of all that came meanwhile: a failed one is then never skipped."""
        while True:
            arrived = [await self._waiting.get()]
            arrived += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
            batches: dict[str, list[PackedBatch]] = {}
            for item in arrived:
                if isinstance(item, PackedBatch):
                    batches.setdefault(item.process_id or self._first_id, []).append(item)
            if hellos := [item for item in arrived if isinstance(item, wire.Hello)]:
                await asyncio.gather(*map(self._welcome_another, hellos))  # in one commit
            await self._store(batches)
            if isinstance(arrived[-1], Exception):
                raise arrived[-1]

    async def _welcome(self, hello: wire.Hello) -> None:
        check_hello(hello, self._token)
        now = clock.now()

        def enter(connection: sa.Connection) -> tuple[int, int]:
            key, acked_seq = register(connection, hello, now)
            if self._server.settings.needs_sign_in:
                lockouts.admit(connection, key, self._token.key)
            return key, acked_seq

        key, acked_seq = await self._server.write(enter)
        self._keys[hello.process_id] = key
        await self._answer(wire.Welcome(wire.PROTOCOL, acked_seq, wire.REVISION, hello.process_id))

    async def _welcome_another(self, hello: wire.Hello) -> None:
        try:
            if hello.process_id not in self._admitted:
                if len(self._admitted) >= wire.MAX_PROCESSES:
                    raise RefusedError(f"a connection takes {wire.MAX_PROCESSES} processes at most")
                self._server.check_room(for_agents=1)
                self._admitted.add(hello.process_id)
                self._count_processes()
            await self._welcome(hello)
        except RefusedError as error:
            await self._refuse(hello.process_id, error)

    async def _store(self, batches: dict[str, list[PackedBatch]]) -> None:
        self._server.note_use()
        self._storing = stored = {
            process_id: self._server.writer.store(Delivery(key, own, clock.now()))
            for process_id, own in batches.items()
            if (key := self._keys.get(process_id)) is not None
        }
        for process_id, own in batches.items():
            try:
                if process_id not in stored:
                    raise RefusedError("a process must be welcomed before it sends a batch")
                ack = await self._server.bridge.result_of(stored[process_id])
            except RefusedError as error:
                if own[-1].process_id is None:  # its sender knows of one process only
                    raise
                await self._refuse(process_id, error)
            else:
                ack.process_id = own[-1].process_id
                await self._answer(ack)

    async def _refuse(self, process_id: str, error: RefusedError) -> None:
        self._keys.pop(process_id, None)
        self._admitted.discard(process_id)
        self._count_processes()
        await self._answer(await refusal_for(self._server, error, process_id))

    def _count_processes(self) -> None:
        """Each counts as an agent, and gets an agent's rates."""
        processes = max(len(self._admitted), 1)
        self._server.connected_agents += processes - self._inbox.processes
        self._inbox.processes = processes

    async def _answer(self, message: msgspec.Struct) -> None:
        # A dying rank's last batches may still be queued.
        with contextlib.suppress(WebSocketDisconnect):
            await send(self._socket, message)


def _packed(message: Message) -> wire.Hello | PackedBatch:
    """The decoded batch must not outlive this call: freeing it later, out of cache, costs more."""
    if isinstance(message, wire.Replay):
        raise RefusedError("a replay needs a connection of its own")
    if isinstance(message, wire.FaultQuery):
        raise RefusedError("a query for faults needs a connection of its own")
    return pack_batch(message) if isinstance(message, wire.Batch) else message
