"""This server's place among those that share its database."""

from __future__ import annotations

import hashlib

import sqlalchemy as sa

from stallwatch_server import clock
from stallwatch_server.store.database import overwriting
from stallwatch_server.store.schema import servers
from stallwatch_server.store.writer import Writer

CHECK_IN_INTERVAL_S = 1.0
ABSENT_AFTER_S = 5.0


class Presence:
    def __init__(self, writer: Writer, name: str) -> None:
        """Under the same ``name``, a restarted server takes up its share of the work at once."""
        self._writer = writer
        self.name = name
        self.present = [name]
        self.checked_in_at = self._since = clock.now()

    def check_in(self) -> None:
        self.present = self._writer.submit(self._record_heartbeat).result()
        now = clock.now()
        self._since, self.checked_in_at = self.listening_since(now), now

    def check_out(self) -> None:
        self._writer.submit(lambda c: c.execute(servers.delete().filter_by(name=self.name)))

    def _record_heartbeat(self, connection: sa.Connection) -> list[str]:
        now = clock.now()
        insert = overwriting(connection.dialect.name, servers, "seen_at")
        connection.execute(insert, {"name": self.name, "seen_at": now})
        connection.execute(servers.delete().where(servers.c.seen_at < now - ABSENT_AFTER_S))
        return list(connection.execute(sa.select(servers.c.name)).scalars())

    def listening_since(self, now: float) -> float:
        """Since when data could be stored without a break. Silence before that means nothing."""
        return now if now - self.checked_in_at > ABSENT_AFTER_S else self._since

    def is_mine(self, task: str) -> bool:
        """All servers reach the same answer, and one that leaves moves only its own tasks."""

        def draw(name: str) -> bytes:
            return hashlib.sha256(f"{name} {task}".encode()).digest()

        return self.present == [self.name] or max(self.present, key=draw) == self.name
