"""Sends a page its data, and again whenever it has changed in the database."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from fastapi import WebSocket, WebSocketDisconnect, status

from stallwatch_server.api.replies import Push
from stallwatch_server.services import Services

MAX_PAGES = 512
PUSH_INTERVAL_S = 0.75
MAX_INTERVAL_S = 5.0
REST_PER_WORK = 3  # so that a tab on a huge run leaves the server time for ingest


def pushed(load: Callable[..., Push]) -> Callable[..., Awaitable[None]]:
    """Makes a websocket route of a plain one that takes ``server``.

    Each message holds the fields that changed, among them ``now``, which serves as a heartbeat.
    """

    async def follow(socket: WebSocket, **arguments: Any) -> None:
        await _push(socket, arguments["server"], functools.partial(load, **arguments))

    plain = inspect.signature(load, eval_str=True)
    socket = inspect.signature(follow, eval_str=True).parameters["socket"]
    vars(follow)["__signature__"] = plain.replace(parameters=[socket, *plain.parameters.values()])
    return follow


async def _push(socket: WebSocket, server: Services, load: Callable[[], Push]) -> None:
    await socket.accept()
    if server.connected_pages >= MAX_PAGES:
        await socket.close(status.WS_1013_TRY_AGAIN_LATER, f"{MAX_PAGES} pages are open already")
        return
    server.connected_pages += 1
    try:
        await _keep_current(socket, server, load)
    finally:
        server.connected_pages -= 1


async def _keep_current(socket: WebSocket, server: Services, load: Callable[[], Push]) -> None:
    """The next message is made only once the last has left, so a slow page gets fewer."""
    closed = asyncio.create_task(socket.receive())  # a browser sends nothing else
    sent: dict[str, Any] = {}
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):
        while not closed.done():
            server.note_use()
            started = time.monotonic()
            data = await asyncio.to_thread(lambda: load().model_dump())
            data["behind"] = server.lag.notice
            news = {key: value for key, value in data.items() if sent.get(key, ...) != value}
            await socket.send_text(msgspec.json.encode(news).decode())
            sent = data
            rest_s = min(REST_PER_WORK * (time.monotonic() - started), MAX_INTERVAL_S)
            await asyncio.wait([closed], timeout=max(PUSH_INTERVAL_S, rest_s))
    closed.cancel()
