"""Running processes: a hello for each, then batches, each acknowledged after its commit."""

from __future__ import annotations

import asyncio
import contextlib
from concurrent.futures import Future
from typing import NamedTuple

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
from stallwatch_server.store.ingest.packed_batch import PackedBatch, pack_batch, pack_bundle
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.team import lockouts
from stallwatch_server.store.team.tokens import Token

MAX_WAITING_MESSAGES = 64


class _Arrival(NamedTuple):
    hello: wire.Hello
    at: float  # which sets its process's clock, however long it then waits


class LiveConnection:
    def __init__(self, socket: WebSocket, inbox: Inbox, server: Services, token: Token) -> None:
        self._socket, self._inbox, self._server, self._token = socket, inbox, server, token
        self._keys: dict[str, int] = {}  # by process id
        self._first_id = ""
        self._admitted: set[str] = set()  # with those that wait for their welcome
        self._read_at, self._silent_s = clock.now(), 0.0  # the latter when the connection ended
        self._storing: list[Future[list[wire.Ack]]] = []
        self._takes_bundles = False  # one that sends them gets its acknowledgements bundled too
        self._waiting: asyncio.Queue[_Arrival | list[PackedBatch] | Exception] = asyncio.Queue(
            MAX_WAITING_MESSAGES
        )

    async def follow(self, first: wire.Hello) -> None:
        self._first_id = first.process_id
        self._admitted.add(first.process_id)
        await self._welcome(first, clock.now())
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
                item = self._packed(await self._inbox.receive())
                self._read_at = clock.now()
                if self._storing and isinstance(item, list) and any(b.is_urgent for b in item):
                    self._server.writer.hurry(self._storing)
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
                for batch in item if isinstance(item, list) else ():
                    batches.setdefault(batch.process_id or self._first_id, []).append(batch)
            if hellos := [item for item in arrived if isinstance(item, _Arrival)]:
                await asyncio.gather(*map(self._welcome_another, hellos))  # in one commit
            await self._store(batches)
            if isinstance(arrived[-1], Exception):
                raise arrived[-1]

    async def _welcome(self, hello: wire.Hello, now: float) -> None:
        check_hello(hello, self._token)

        def enter(connection: sa.Connection) -> tuple[int, int]:
            key, acked_seq = register(connection, hello, now)
            if self._server.settings.needs_sign_in:
                lockouts.admit(connection, key, self._token.key)
            return key, acked_seq

        key, acked_seq = await self._server.write(enter)
        self._keys[hello.process_id] = key
        await self._answer(wire.Welcome(wire.PROTOCOL, acked_seq, wire.REVISION, hello.process_id))

    async def _welcome_another(self, arrival: _Arrival) -> None:
        hello = arrival.hello
        try:
            if hello.process_id not in self._admitted:
                if len(self._admitted) >= wire.MAX_PROCESSES:
                    raise RefusedError(f"a connection takes {wire.MAX_PROCESSES} processes at most")
                self._server.check_room(for_agents=1)
                self._admitted.add(hello.process_id)
                self._count_processes()
            await self._welcome(*arrival)
        except RefusedError as error:
            await self._refuse(hello.process_id, error)

    async def _store(self, batches: dict[str, list[PackedBatch]]) -> None:
        self._server.note_use()
        for process_id in batches.keys() - self._keys.keys():
            del batches[process_id]
            unknown = RefusedError("a process must be welcomed before it sends a batch")
            await self._refuse(process_id, unknown)
        acks: list[wire.Ack] = []
        try:
            acks += await self._write(batches) if batches else ()
        except RefusedError:
            for process_id, own in batches.items():  # find those at fault, and spare the others
                try:
                    acks += await self._write({process_id: own})
                except RefusedError as error:
                    if own[-1].process_id is None:  # its sender knows of one process only
                        raise
                    await self._refuse(process_id, error)
        for answer in [wire.Acks(acks)] if acks and self._takes_bundles else acks:
            await self._answer(answer)

    async def _write(self, batches: dict[str, list[PackedBatch]]) -> list[wire.Ack]:
        now = clock.now()
        deliveries = [Delivery(self._keys[sender], own, now) for sender, own in batches.items()]
        self._storing = [self._server.writer.store(*deliveries)]
        acks = await self._server.bridge.result_of(self._storing[0])
        self._storing = []
        interval_s = self._server.batch_interval_s
        for ack, own in zip(acks, batches.values(), strict=True):
            ack.process_id, ack.interval_s = own[-1].process_id, interval_s
        return acks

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

    def _packed(self, message: Message) -> _Arrival | list[PackedBatch]:
        """What was decoded must not outlive this call: freeing it out of cache costs more."""
        if isinstance(message, wire.Bundle):
            self._takes_bundles = True
            return pack_bundle(message)
        if isinstance(message, wire.Replay):
            raise RefusedError("a replay needs a connection of its own")
        if isinstance(message, wire.FaultQuery):
            raise RefusedError("a query for faults needs a connection of its own")
        if isinstance(message, wire.Hello):
            return _Arrival(message, clock.now())
        return [pack_batch(message)]
