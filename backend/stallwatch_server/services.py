"""What routes need of the running server."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import sqlalchemy as sa
from fastapi import Depends
from starlette.requests import HTTPConnection

from stallwatch._core import pacing
from stallwatch_server import open_files
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.future_bridge import FutureBridge
from stallwatch_server.lag import Lag
from stallwatch_server.settings import Settings
from stallwatch_server.store.database import Database, RefusedError
from stallwatch_server.store.team.presence import Presence
from stallwatch_server.store.writer import Writer
from stallwatch_server.tasks import PeriodicTask

T = TypeVar("T")
MESSAGES_PER_S = 200  # beyond this, healthy agents are asked to report less often
BUNDLED_PER_MESSAGE = 4  # so many batches cost as much as the message that brings them


@dataclass
class Services:
    settings: Settings
    database: Database
    writer: Writer
    presence: Presence
    judge: Judge
    lag: Lag
    tasks: list[PeriodicTask] = field(default_factory=list)
    bridge: FutureBridge = field(default_factory=FutureBridge)
    connected_agents: int = 0
    agent_sockets: int = 0
    connected_pages: int = 0
    open_requests: int = 0
    joined_at: float = 0.0  # when an agent last connected, on the monotonic clock
    used_at: float = field(default_factory=time.monotonic)  # by an agent or a browser

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        return await self.bridge.result_of(self.writer.submit(work))

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def check_room(self, for_agents: int) -> None:
        if self.connected_agents + for_agents > (limit := self.settings.max_agents):
            reason = f"the server has its {limit} agents already; see STALLWATCH_MAX_AGENTS"
            raise RefusedError(reason, retry=True)
        # Further processes on a connection need no file.
        if not for_agents and self.agent_sockets > open_files.room_for_agents():
            raise RefusedError(open_files.shortage(), retry=True)

    @property
    def batch_interval_s(self) -> int:
        """What it asks of its agents. Most of a batch's cost is the same however much it holds."""
        load = self.agent_sockets + self.connected_agents / BUNDLED_PER_MESSAGE
        longest_s = int(self.settings.no_contact_after // 3)
        # Only a huge job's ranks take up a longer one, and some of them are always heard.
        if longest_s >= pacing.BUSY_INTERVAL_S:
            longest_s = pacing.longest_interval_s(self.connected_agents)
        return max(min(math.ceil(load / MESSAGES_PER_S), longest_s), 1)

    def note_use(self) -> None:
        self.used_at = time.monotonic()


async def _services(connection: HTTPConnection) -> Services:
    services: Services = connection.app.state.services
    services.note_use()
    return services


Server = Annotated[Services, Depends(_services)]
