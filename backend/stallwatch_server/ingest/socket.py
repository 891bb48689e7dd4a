"""The route that agents connect to."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

import sqlalchemy as sa
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from stallwatch._core import wire
from stallwatch_server.access import Viewer
from stallwatch_server.ingest.faults import answer_faults
from stallwatch_server.ingest.live import LiveConnection
from stallwatch_server.ingest.messages import Inbox, refusal_for, send
from stallwatch_server.ingest.replay import take_replay
from stallwatch_server.services import Server, Services
from stallwatch_server.store.damage import DamageError
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.team.tokens import Token

log = logging.getLogger(__name__)
router = APIRouter()

HELLO_LIMIT_S = 30


@router.websocket(wire.INGEST_PATH)
async def ingest(socket: WebSocket, server: Server, token: Viewer) -> None:
    await socket.accept()
    server.connected_agents += 1
    server.agent_sockets += 1
    server.joined_at = time.monotonic()
    try:
        await _exchange(socket, server, token)
    except WebSocketDisconnect:
        return
    except RefusedError as error:
        await _refuse(socket, await refusal_for(server, error))
    except DamageError as error:
        await _refuse(socket, wire.Refusal(f"{error.reason}; see the server's log", retry=True))
    except Exception as error:
        if not isinstance(error, sa.exc.OperationalError):  # the writer reports an outage, once
            log.exception("could not store an agent's message")
        await _refuse(socket, wire.Refusal("the server cannot store data now", retry=True))
    finally:
        server.connected_agents -= 1
        server.agent_sockets -= 1


async def _exchange(socket: WebSocket, server: Services, token: Token) -> None:
    inbox = Inbox(socket)
    try:
        first = await asyncio.wait_for(inbox.receive(), HELLO_LIMIT_S)
    except asyncio.TimeoutError:
        raise RefusedError(f"no hello within {HELLO_LIMIT_S} s") from None
    server.check_room(for_agents=0)  # this one is counted already
    if isinstance(first, wire.Replay):
        await take_replay(socket, inbox, server, token, first)
    elif isinstance(first, wire.FaultQuery):
        await answer_faults(socket, server, token, first)
    elif isinstance(first, wire.Hello):
        await LiveConnection(socket, inbox, server, token).follow(first)
    else:
        raise RefusedError("the first message must be a hello")


async def _refuse(socket: WebSocket, refusal: wire.Refusal) -> None:
    code = status.WS_1013_TRY_AGAIN_LATER if refusal.retry else status.WS_1008_POLICY_VIOLATION
    with contextlib.suppress(WebSocketDisconnect):
        await send(socket, refusal)
        with contextlib.suppress(RuntimeError):
            await socket.close(code)
