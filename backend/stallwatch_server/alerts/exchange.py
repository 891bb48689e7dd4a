"""One POST within a limit on its whole time, which tells whether the request had left.

The limits of httpx are on each read, so a reply that trickles would never reach them.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import httpx

from stallwatch._core.addresses import PREFIX
from stallwatch._core.connecting import SettingError, Way
from stallwatch_server.http_clients import explain_failure, explain_proxys_answer, http_way_to

CONNECT_S = 5.0
LIMIT_S = 30.0
SLOW_S = 1.5
_MAX_BODY_BYTES = 1 << 20


@dataclass(frozen=True)
class Patience:
    on_slow: Callable[[], object] = lambda: None  # once, if the request has left and nothing comes
    has_run_out: Callable[[], bool] = lambda: False  # asked only after SLOW_S


@dataclass
class Exchange:
    has_left: bool = False
    status: int | None = None
    headers: httpx.Headers = field(default_factory=httpx.Headers)
    body: bytes = b""
    fault: str | None = None  # what was in the way; never holds a secret
    is_cut_short: bool = False  # by this side


def post(
    url: str, body: bytes, headers: dict[str, str], patience: Patience, *, needs_body: bool
) -> Exchange:
    exchange = Exchange()

    async def watch() -> None:
        talking = asyncio.create_task(_talk(exchange, url, body, headers, needs_body))
        began, is_slow = time.monotonic(), False
        while not (await asyncio.wait([talking], timeout=SLOW_S / 3))[0]:
            if (spent_s := time.monotonic() - began) < SLOW_S:
                continue
            is_refused = exchange.status is not None and exchange.status >= 300
            if is_refused or spent_s > LIMIT_S or patience.has_run_out():
                exchange.is_cut_short = True
                return  # which cancels the task
            if exchange.has_left and not is_slow:
                is_slow = True
                patience.on_slow()
        talking.result()

    try:
        asyncio.run(watch())
    except OSError as error:  # an event loop needs files too
        exchange.fault = explain_failure(error, Way())
    return exchange


def warm_up() -> None:
    """Loads certificates and modules, which would otherwise delay the first alert."""
    with contextlib.suppress(OSError):  # each alert then says why
        httpx.AsyncClient(verify=_certificates(), trust_env=False)


@functools.cache
def _certificates() -> ssl.SSLContext:
    """The system's authorities, and httpx's too, since a small image may have none."""
    context = httpx.create_ssl_context()
    context.load_default_certs()
    if own := os.environ.get(f"{PREFIX}CA_FILE"):
        try:
            context.load_verify_locations(own)
        except OSError as error:
            raise SettingError(f"cannot read {PREFIX}CA_FILE: {error.strerror}") from None
    return context


async def _talk(
    exchange: Exchange, url: str, body: bytes, headers: dict[str, str], needs_body: bool
) -> None:
    async def content() -> AsyncIterator[bytes]:
        yield body
        exchange.has_left = True

    headers = {**headers, "Content-Length": str(len(body))}
    way = Way()
    try:
        way = http_way_to(url)
        client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=CONNECT_S),
            verify=_certificates(),
            proxy=way.proxy,
            trust_env=False,
        )
        async with client, client.stream("POST", url, content=content(), headers=headers) as reply:
            if obstacle := explain_proxys_answer(reply, way):
                exchange.fault = obstacle
                return
            exchange.status, exchange.headers = reply.status_code, reply.headers
            if needs_body or not reply.is_success:
                async for part in reply.aiter_bytes():
                    exchange.body += part
                    if len(exchange.body) > _MAX_BODY_BYTES:
                        break
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        exchange.fault = explain_failure(error, way)
