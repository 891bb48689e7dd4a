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
HEARTBEAT_S = 5.0
# What a page costs beyond the usual takes this share of a core, which leaves time for ingest.
USUAL_COST_S, PAGE_SHARE = 0.15, 0.1
LONGEST_REST_S = 20.0
RANKS_AT_USUAL_PACE = 2048


def refresh_s_for(ranks: int, usual_s: float) -> float:
    """For how long to keep what costs more with each rank."""
    return usual_s * max(ranks / RANKS_AT_USUAL_PACE, 1)


def pushed(load: Callable[..., Push]) -> Callable[..., Awaitable[None]]:
    """Makes a websocket route of a plain one that takes ``server``.

    Each message holds the fields that changed, among them ``now``. An empty one is a heartbeat.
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
    rest_s = 0.0
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):
        while not closed.done():
            loading = asyncio.create_task(_load_after(rest_s, load))
            try:
                while not await _ends_soon(loading, closed):
                    await socket.send_text("{}")
                if closed.done():
                    break
                data, cost_s = loading.result()
            finally:
                loading.cancel()
            server.note_use()
            data["behind"] = server.lag.notice
            news = {key: value for key, value in data.items() if sent.get(key, ...) != value}
            await socket.send_text(msgspec.json.encode(news).decode())
            sent, rest_s = data, _rest_s(cost_s)
    closed.cancel()


def _rest_s(cost_s: float) -> float:
    return min(PUSH_INTERVAL_S + max(cost_s - USUAL_COST_S, 0) / PAGE_SHARE, LONGEST_REST_S)


async def _ends_soon(*tasks: asyncio.Task[Any]) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=HEARTBEAT_S, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def _load_after(rest_s: float, load: Callable[[], Push]) -> tuple[dict[str, Any], float]:
    """With the CPU time that it took."""

    def timed() -> tuple[dict[str, Any], float]:
        began_s = time.thread_time()
        return load().model_dump(), time.thread_time() - began_s

    await asyncio.sleep(rest_s)
    return await asyncio.to_thread(timed)
