"""Alerts that have not arrived: showing them, trying them again, and dismissing them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from stallwatch._core.wire import TOKEN_REVOKED
from stallwatch_server.run_states import ENDED
from stallwatch_server.store.records.alerts import ALL_CLEARS, BEHIND, NO_CONTACT, same_matter
from stallwatch_server.store.records.outlines import ALL_CLEAR_KEY, WITH_SUBJECTS
from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.schema import alerts, destinations, findings, runs

MAX_LISTED = 500
NEWS_S = 86_400.0
USUAL_ANSWER_S = 10.0  # an answer that is awaited for less is not worth a notice

_OTHER = alerts.alias()
_IS_ALARM = alerts.c.event.not_in((*ALL_CLEARS, *ENDED))
_IS_CLOSED = findings.c.resolved_at.is_not(None) | findings.c.closed_as.is_not(None)
_IS_OVER = _IS_ALARM & (_IS_CLOSED | ALL_CLEAR_KEY.is_not(None))
# To send it now would contradict what the destination was told since.
_IS_SUPERSEDED = sa.exists().where(
    same_matter(_OTHER),
    _OTHER.c.key > alerts.c.key,
    _OTHER.c.state.in_(("sent", "unconfirmed")),
)
_TITLE = sa.case(
    (findings.c.title.is_not(None), findings.c.title),
    (alerts.c.event == BEHIND, "The server is behind"),
    (alerts.c.run_key.is_(None), "The server was behind"),
    (alerts.c.event.in_(ENDED), "The run ended"),
    (alerts.c.detail == TOKEN_REVOKED, "Its token was revoked"),
    (alerts.c.event == NO_CONTACT, "Out of contact"),
    else_="The run was out of contact",
)


@dataclass(frozen=True)
class Failure:
    key: int
    run_id: str | None  # None if it is about a server
    run_name: str | None
    owner: str | None
    finding_id: str | None
    title: str
    is_all_clear: bool
    is_over: bool  # an alarm whose incident has ended since
    destination: str
    state: Literal["waiting", "failed", "unconfirmed"]
    error: str


def failures(
    connection: sa.Connection,
    projects: Collection[str] | None,
    now: float,
    run_key: int | None = None,
    keys: Sequence[int] | None = None,
) -> list[Failure]:
    """Newest first: those of the last day, and older ones if the destination still fails."""
    is_stuck = (alerts.c.state == "waiting") & (
        alerts.c.error.is_not(None) | (destinations.c.failures > 0)
    )
    is_given_up = (alerts.c.state == "failed") | (
        (alerts.c.state == "unconfirmed") & (alerts.c.tried_at < now - USUAL_ANSWER_S)
    )
    is_current = (alerts.c.tried_at > now - NEWS_S) | destinations.c.error.is_not(None)
    query = sa.select(
        alerts.c.key,
        *runs.c["id", "name", "owner"],
        findings.c.id,
        _TITLE,
        alerts.c.event.in_(ALL_CLEARS),
        _IS_OVER,
        *alerts.c["destination", "state"],
        sa.func.coalesce(alerts.c.error, destinations.c.error, "not tried yet"),
    )
    query = query.select_from(
        WITH_SUBJECTS.outerjoin(destinations, destinations.c.name == alerts.c.destination)
    ).where(
        alerts.c.state.in_(("waiting", "failed", "unconfirmed")),
        is_stuck | (is_given_up & is_current & ~_IS_SUPERSEDED),
        alerts.c.run_key.is_(None) | in_projects(projects),
        sa.true() if run_key is None else alerts.c.run_key == run_key,
        sa.true() if keys is None else alerts.c.key.in_(keys),
    )
    rows = connection.execute(query.order_by(alerts.c.key.desc()).limit(MAX_LISTED))
    return [Failure(*row) for row in rows]


def still_news(connection: sa.Connection, destination: str, now: float) -> list[int]:
    """The failed alerts that are worth another try unasked."""
    query = sa.select(alerts.c.key).select_from(WITH_SUBJECTS)
    query = query.where(
        alerts.c.state == "failed",
        alerts.c.destination == destination,
        (alerts.c.created_at > now - NEWS_S) | (_IS_ALARM & runs.c.watched),
        ~_IS_OVER,
        ~_IS_SUPERSEDED,
    )
    return list(connection.scalars(query))


def requeue(connection: sa.Connection, keys: Sequence[int], now: float) -> None:
    """They keep their errors, and so stay listed until they arrive."""
    own = alerts.c.key.in_(keys) & alerts.c.state.in_(("failed", "unconfirmed"))
    connection.execute(alerts.update().where(own).values(state="waiting", requeued_at=now))


def unpark(connection: sa.Connection, keys: Sequence[int], now: float) -> None:
    """The all-clears whose alarms have now been delivered."""
    parked = alerts.c.key.in_(keys) & (alerts.c.state == "parked")
    connection.execute(alerts.update().where(parked).values(state="waiting", requeued_at=now))


def end_back_off(connection: sa.Connection, names: Collection[str], now: float) -> None:
    failing = destinations.c.name.in_(names) & (destinations.c.failures > 0)
    connection.execute(destinations.update().where(failing).values(free_at=now))


def dismiss(connection: sa.Connection, keys: Sequence[int]) -> None:
    """An unconfirmed alarm has most likely arrived, so its all-clear is still owed."""
    state = sa.case((alerts.c.state == "unconfirmed", "sent"), else_="dismissed")
    own = alerts.update().where(alerts.c.key.in_(keys), alerts.c.state != "sent")
    connection.execute(own.values(state=state))
