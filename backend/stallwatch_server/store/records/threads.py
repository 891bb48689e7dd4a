"""Slack's threads. Each alert notes the thread that it began or replied to."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from stallwatch_server.store.records.outlines import Outline, outlines
from stallwatch_server.store.schema import alerts, findings, runs

_COST_REFRESH_S = 300.0
_QUIET_AFTER_S = 86_400.0


def appearance(outline: Outline) -> str:
    """Two words. The second changes with the title and the cost, which may move all the time."""
    over = outline.resolved_at if outline.finding_key else outline.all_clear_key
    standing = (outline.severity, outline.location, outline.acknowledged_at, outline.is_muted)
    facts = (over, outline.closed_as, outline.run_name, *standing)
    figures = (outline.title, (outline.confirmed_at or 0) // _COST_REFRESH_S)
    return " ".join(hashlib.sha256(repr(p).encode()).hexdigest()[:12] for p in (facts, figures))


def record_reply(connection: sa.Connection, keys: Sequence[int], thread: str) -> None:
    connection.execute(alerts.update().where(alerts.c.key.in_(keys)).values(thread=thread))


def record_shown(
    connection: sa.Connection, shown: Sequence[Outline], thread: str, now: float
) -> None:
    """The thread's first message now shows these alerts as they were when they were read."""
    for outline in shown:
        own = alerts.update().where(alerts.c.key == outline.key)
        connection.execute(own.values(thread=thread, shown=appearance(outline), shown_at=now))


def stop_editing(connection: sa.Connection, thread: str) -> None:
    connection.execute(alerts.update().filter_by(thread=thread).values(shown=None))


def forget(connection: sa.Connection, thread: str) -> None:
    """What follows goes to the channel."""
    connection.execute(alerts.update().filter_by(thread=thread).values(thread=None, shown=None))


def maybe_outdated(
    connection: sa.Connection, destinations: Collection[str], now: float
) -> list[Outline]:
    """Of the alerts that began a thread, those whose incident is open or has changed of late."""
    since = now - _QUIET_AFTER_S
    return outlines(
        connection,
        alerts.c.state == "sent",
        alerts.c.destination.in_(destinations),
        alerts.c.shown.is_not(None),
        sa.or_(
            alerts.c.shown_at > since,
            findings.c.acknowledged_at > since,
            sa.func.coalesce(findings.c.closed_at, findings.c.resolved_at) > since,
            findings.c.resolved_at.is_(None) & (runs.c.heard_at > since),
            alerts.c.run_key.is_(None),
        ),
    )


def first_message(connection: sa.Connection, thread: str) -> list[Outline]:
    return outlines(connection, alerts.c.thread == thread, alerts.c.shown.is_not(None))
