"""Lets the messages of many agents pile up for a moment, to be read in one go.

Waking the event loop costs several times as much as reading a batch, and a thousand agents would
wake it a thousand times a second.
"""

from __future__ import annotations

import asyncio
import time

from stallwatch_server import clock
from stallwatch_server.services import Services

MANY_AGENTS = 64
SLEEP_S, AWAKE_S = 0.04, 0.002
ARRIVALS_S = 0.25


async def coalesce_reads(server: Services) -> None:
    while True:
        is_crowded = server.connected_agents >= MANY_AGENTS
        # The loop accepts one connection in each turn, so a crowd that arrives needs many turns.
        is_quiet = not server.open_requests and time.monotonic() - server.joined_at > ARRIVALS_S
        if is_crowded and is_quiet:
            time.sleep(SLEEP_S)  # blocks the loop, which is the point
        rest_s = AWAKE_S if is_crowded else 1.0
        server.lag.loop_due_at = clock.now() + rest_s
        await asyncio.sleep(rest_s)
