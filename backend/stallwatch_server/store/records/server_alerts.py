"""Alerts about a server itself, which belong to no run."""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch_server.store.records.alerts import BEHIND, CAUGHT_UP
from stallwatch_server.store.schema import alerts


def tell_whether_behind(
    connection: sa.Connection, server: str, is_behind: bool, detail: str, now: float
) -> None:
    """Queues a word only if it differs from the last about this server, even before a restart.

    ``server`` is a name that people can read, and ``detail`` is a sentence or two.
    """
    of_server = sa.select(alerts.c.event).where(
        alerts.c.run_key.is_(None), alerts.c.server == server
    )
    latest = of_server.order_by(alerts.c.created_at.desc(), alerts.c.key.desc()).limit(1)
    event = BEHIND if is_behind else CAUGHT_UP
    if event != (connection.scalar(latest) or CAUGHT_UP):
        about = {"server": server, "event": event, "detail": detail}
        connection.execute(alerts.insert().values(**about, state="new", created_at=now))
