"""Shares out the limit on open files, so that connections leave enough for database and alerts."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import resource
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

log = logging.getLogger(__name__)

_FOR_OWN_USE = 80  # 24 database connections of two files each, alerts, and Python's own
_FOR_BROWSERS = 48
REMEDY = "raise `ulimit -n` or LimitNOFILE for the server"


def raise_limit() -> None:
    """Each rank holds one, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def room_for_agents() -> int:
    return max(_limit() - _FOR_OWN_USE - _FOR_BROWSERS, _limit() // 4)


@functools.cache  # so that the log has it once
def shortage() -> str:
    reason = f"the server may open only {_limit()} files, enough for {room_for_agents()} agents"
    log.error("agents are turned away: %s; %s", reason, REMEDY)
    return f"{reason}; {REMEDY}"


def protocol_within_limit(**options: Any) -> asyncio.Protocol:
    """For uvicorn. A crowd that connects at once takes files before any route can refuse it."""
    if len(options["server_state"].connections) < max(_limit() - _FOR_OWN_USE, _limit() // 2):
        return AutoHTTPProtocol(**options)
    return _TurnAway()


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        reply = f"HTTP/1.1 503 {shortage()}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        transport.write(reply.encode())
        transport.close()
