"""The outbox of alerts, once they are addressed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch._core.findings import Finding, Severity
from stallwatch_server.run_states import ENDED
from stallwatch_server.store.database import upsert
from stallwatch_server.store.records.endings import Ending
from stallwatch_server.store.records.findings import finding_by_key
from stallwatch_server.store.records.runs import Run, in_projects, run_by_key
from stallwatch_server.store.schema import alerts, destinations, runs

NO_CONTACT, BACK_IN_CONTACT = "no_contact", "back_in_contact"
BEHIND, CAUGHT_UP = "behind", "caught_up"
ALL_CLEARS = ("resolved", "ended", BACK_IN_CONTACT, CAUGHT_UP)
# An addressed alert is in one of these states, unless it is muted or dismissed, or is parked: an
# all-clear whose alarm was not delivered. Unconfirmed is one that Slack took without an answer.
OWED_OR_TOLD = ("waiting", "failed", "unconfirmed", "sent")
GIVE_UP_S = 6 * 3600.0
MAX_AT_ONCE = 500


@dataclass(frozen=True)
class Alert:
    key: int
    event: str  # opened or resolved, of a finding; NO_CONTACT or BACK_IN_CONTACT; how a run ended
    created_at: float
    run: Run
    finding: Finding | None
    ending: Ending | None = None  # read only when it is sent
    server: str | None = None  # if it is about one; ``run`` is then a blank with the server's name
    detail: str | None = None

    @property
    def is_end(self) -> bool:
        return self.event in ENDED

    @property
    def is_all_clear(self) -> bool:
        return self.event in ALL_CLEARS

    @property
    def severity(self) -> Severity:
        if self.is_end:
            gravest = (
                self.ending.findings[0].severity if self.ending and self.ending.findings else None
            )
            return "critical" if self.event == "failed" else gravest or "info"
        return self.finding.severity if self.finding else "warning"

    @property
    def is_muted(self) -> bool:
        return self.run.muted or (self.finding is not None and self.finding.muted)


@dataclass(frozen=True)
class Destination:
    failures: int = 0  # tries in a row that are worth repeating
    error: str | None = None  # of the latest try


def load(connection: sa.Connection, limit: int, *where: sa.ColumnElement[bool]) -> list[Alert]:
    loaded = []
    query = sa.select(alerts).where(*where).order_by(alerts.c.key).limit(limit)
    for row in connection.execute(query).all():
        run = run_by_key(connection, row.run_key) if row.run_key else _blank_run(row)
        assert run is not None
        finding = finding_by_key(connection, row.finding_key) if row.finding_key else None
        about = {"server": row.server, "detail": row.detail}
        loaded.append(Alert(row.key, row.event, row.created_at, run, finding, **about))
    return loaded


def by_keys(connection: sa.Connection, keys: Sequence[int]) -> list[Alert]:
    return load(connection, len(keys), alerts.c.key.in_(keys))


def _blank_run(row: sa.Row[Any]) -> Run:
    """Webhook receivers expect every message to have a run."""
    name = f"Stallwatch on {row.server}"
    return Run(0, "", name, "", None, "running", 0, 0, row.created_at, row.created_at)


def overdue(now: float | sa.ColumnElement[float]) -> sa.ColumnElement[bool]:
    since = sa.func.coalesce(alerts.c.requeued_at, alerts.c.created_at)
    return (alerts.c.state == "waiting") & (since < now - GIVE_UP_S)


def same_matter(other: sa.FromClause) -> sa.ColumnElement[bool]:
    """Whether ``other``, an alias of the alerts, is about the same incident to the same route."""
    return sa.and_(
        (other.c.run_key == alerts.c.run_key)
        | (other.c.run_key.is_(None) & (other.c.server == alerts.c.server)),
        other.c.finding_key.is_not_distinct_from(alerts.c.finding_key),
        other.c.destination == alerts.c.destination,
        other.c.event.not_in(ENDED),
        alerts.c.event.not_in(ENDED),
    )


def waiting_for(destination: str | sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    return (alerts.c.state == "waiting") & (alerts.c.destination == destination)


# Built once, since it is asked five times a second.
_NAME, _NOW = sa.bindparam("name", type_=sa.Text), sa.bindparam("now", type_=sa.Double)
_IS_BUSY = sa.exists().where(
    destinations.c.name == _NAME,
    (destinations.c.free_at > _NOW) | (destinations.c.claimed_until > _NOW),
)
_IS_DUE = sa.select(sa.exists().where(waiting_for(_NAME)) & ~_IS_BUSY)


def is_due(connection: sa.Connection, destination: str, now: float) -> bool:
    return bool(connection.scalar(_IS_DUE, {"name": destination, "now": now}))


def claim(
    connection: sa.Connection, destination: str, keys: Sequence[int], now: float, for_s: float
) -> bool:
    """Whether these still wait. No other server then sends there until ``release`` or ``for_s``."""
    count = sa.select(sa.func.count()).where(waiting_for(destination), alerts.c.key.in_(keys))
    if not is_due(connection, destination, now) or connection.scalar(count) != len(keys):
        return False
    until = {"claimed_until": now + for_s}
    insert = upsert(connection, destinations).values(name=destination, free_at=now, **until)
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=until))
    return True


def record(
    connection: sa.Connection, keys: Sequence[int], state: str, error: str | None, now: float
) -> None:
    own = alerts.update().where(alerts.c.key.in_(keys))
    if state not in ("sent", "unconfirmed"):  # someone may have dismissed it during the try
        own = own.where(alerts.c.state != "dismissed")
    connection.execute(own.values(state=state, error=error, tried_at=now))


def destination_named(connection: sa.Connection, name: str) -> Destination:
    query = sa.select(destinations.c.failures, destinations.c.error).filter_by(name=name)
    return Destination(*connection.execute(query).first() or ())


def release(connection: sa.Connection, name: str, free_at: float, health: Destination) -> None:
    own = destinations.update().filter_by(name=name)
    connection.execute(own.values(free_at=free_at, claimed_until=None, **vars(health)))


def messages_since(connection: sa.Connection, destination: str, since: float) -> int:
    query = sa.select(sa.func.count(alerts.c.tried_at.distinct())).where(
        alerts.c.state == "sent", alerts.c.destination == destination, alerts.c.tried_at > since
    )
    return connection.execute(query).scalar_one()


def has_runs(connection: sa.Connection, count: int, heard_since: float) -> bool:
    """Whether at least so many are watched, or were heard of late."""
    recent = sa.select(runs.c.key).where(runs.c.watched | (runs.c.heard_at > heard_since))
    return connection.scalar(recent.offset(count - 1).limit(1)) is not None


def count_by_state(connection: sa.Connection, projects: Collection[str] | None) -> dict[str, int]:
    query = sa.select(alerts.c.state, sa.func.count()).join(runs).where(in_projects(projects))
    return dict(connection.execute(query.group_by(alerts.c.state)).all())
