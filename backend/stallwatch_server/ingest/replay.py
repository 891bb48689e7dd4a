"""The conversation of `stallwatch sync`: a run's past, judged as of the time when it happened."""

from __future__ import annotations

import asyncio
import functools
import itertools

import sqlalchemy as sa
from fastapi import WebSocket

from stallwatch._core import wire
from stallwatch._core.errors.blame import LONGEST_WAIT_S
from stallwatch_server import clock
from stallwatch_server.ingest.messages import Inbox, check_hello, check_protocol, send
from stallwatch_server.services import Services
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.ingest.batches import Delivery
from stallwatch_server.store.ingest.packed_batch import pack_batch
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.records import runs
from stallwatch_server.store.series import rollups
from stallwatch_server.store.team.tokens import Token


async def take_replay(
    socket: WebSocket, inbox: Inbox, server: Services, token: Token, stretch: wire.Replay
) -> None:
    keys: dict[str, int] = {}  # by process id
    for number in itertools.count(1):
        server.note_use()
        check_protocol(stretch.protocol)
        for part in stretch.parts:
            check_hello(part.hello, token)
        if hellos := [part.hello for part in stretch.parts if part.hello.process_id not in keys]:
            keys |= await server.write(functools.partial(_register, hellos, clock.now()))
        before = await asyncio.to_thread(_heard_at, server, keys)
        await _store(server, stretch, keys)
        for run_key, heard_at in (await asyncio.to_thread(_heard_at, server, keys)).items():
            # Otherwise the server knows a later state already, and has no use for this one.
            if heard_at > before.get(run_key, 0):
                await asyncio.to_thread(server.judge.judge_replayed, run_key, heard_at)
            if stretch.last:
                await _judge_after_end(server, run_key, heard_at)
        await send(socket, wire.Ack(number))
        if not isinstance(following := await inbox.receive(), wire.Replay):
            raise RefusedError("only a replay may follow a replay")
        stretch = following


async def _judge_after_end(server: Services, run_key: int, heard_at: float) -> None:
    """A crash is named only after a wait for more news, and nobody looks at this run again."""
    settled_at = heard_at + LONGEST_WAIT_S + 0.1
    await asyncio.sleep(min(settled_at - clock.now(), 2 * LONGEST_WAIT_S))
    for moment in (settled_at, clock.now()):
        await asyncio.to_thread(server.judge.judge_replayed, run_key, moment)


def _register(hellos: list[wire.Hello], now: float, connection: sa.Connection) -> dict[str, int]:
    return {h.process_id: register(connection, h, now, replayed=True)[0] for h in hellos}


def _heard_at(server: Services, keys: dict[str, int]) -> dict[int, float]:
    with server.database.read() as connection:
        return runs.heard_at_of_runs_with(connection, list(keys.values()))


async def _store(server: Services, stretch: wire.Replay, keys: dict[str, int]) -> None:
    now = clock.now()
    deliveries = [
        Delivery(keys[part.hello.process_id], [*map(pack_batch, part.batches)], now, replayed=True)
        for part in stretch.parts
        if part.batches
    ]
    # Rules read the rollups, and a replay outruns the task that keeps them current.
    folded = server.writer.submit(lambda c: rollups.fold(c, list(keys.values())), routine=True)
    await asyncio.gather(
        asyncio.wrap_future(folded), asyncio.wrap_future(server.writer.store(*deliveries))
    )
