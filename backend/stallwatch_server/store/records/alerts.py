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
from stallwatch_server.store.schema import alerts, destinations, findings, runs

NO_CONTACT, BACK_IN_CONTACT = "no_contact", "back_in_contact"
BEHIND, CAUGHT_UP = "behind", "caught_up"
ALL_CLEARS = ("resolved", "ended", BACK_IN_CONTACT, CAUGHT_UP)
GIVE_UP_S = 6 * 3600.0
_SHOW_FAILURES_S = 86_400.0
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
class Failure:
    run_id: str
    finding_id: str | None
    title: str
    destination: str
    error: str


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


def _blank_run(row: sa.Row[Any]) -> Run:
    """Webhook receivers expect every message to have a run."""
    name = f"Stallwatch on {row.server}"
    return Run(0, "", name, "", None, "running", 0, 0, row.created_at, row.created_at)


def overdue(now: float) -> sa.ColumnElement[bool]:
    return (alerts.c.state == "waiting") & (alerts.c.created_at < now - GIVE_UP_S)


def _waiting_for(destination: str) -> sa.ColumnElement[bool]:
    return (alerts.c.state == "waiting") & (alerts.c.destination == destination)


def is_due(connection: sa.Connection, destination: str, now: float) -> bool:
    busy = sa.exists().where(destinations.c.name == destination, destinations.c.free_at > now)
    query = sa.select(sa.exists().where(_waiting_for(destination)) & ~busy)
    return bool(connection.execute(query).scalar())


def claim(connection: sa.Connection, destination: str, now: float, for_s: float) -> list[Alert]:
    """What waits, oldest first. No other server sends there until ``release``, or for ``for_s``."""
    if not is_due(connection, destination, now):
        return []
    waiting = load(connection, MAX_AT_ONCE, _waiting_for(destination))
    record(connection, [alert for alert in waiting if alert.is_muted], "muted", None, now)
    if waiting := [alert for alert in waiting if not alert.is_muted]:
        until = {"free_at": now + for_s}
        insert = upsert(connection, destinations).values(name=destination, **until)
        connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=until))
    return waiting


def record(
    connection: sa.Connection, tried: Sequence[Alert], state: str, error: str | None, now: float
) -> None:
    own = alerts.update().where(alerts.c.key.in_([alert.key for alert in tried]))
    connection.execute(own.values(state=state, error=error, tried_at=now))


def failures_in_a_row(connection: sa.Connection, destination: str) -> int:
    query = sa.select(destinations.c.failures).where(destinations.c.name == destination)
    return int(connection.execute(query).scalar_one())


def release(connection: sa.Connection, destination: str, free_at: float, failures: int) -> None:
    own = destinations.update().where(destinations.c.name == destination)
    connection.execute(own.values(free_at=free_at, failures=failures))


def sent_since(connection: sa.Connection, destination: str, since: float) -> int:
    query = sa.select(sa.func.count()).where(
        alerts.c.state == "sent", alerts.c.destination == destination, alerts.c.tried_at > since
    )
    return connection.execute(query).scalar_one()


def count_by_state(connection: sa.Connection, projects: Collection[str] | None) -> dict[str, int]:
    query = sa.select(alerts.c.state, sa.func.count()).join(runs).where(in_projects(projects))
    return dict(connection.execute(query.group_by(alerts.c.state)).all())


def failures(
    connection: sa.Connection, projects: Collection[str] | None, now: float
) -> list[Failure]:
    """Those of the last day, and older ones whose destination has taken nothing since."""
    later = alerts.alias()
    recovered = sa.exists().where(
        later.c.state == "sent",
        later.c.destination == alerts.c.destination,
        later.c.tried_at > alerts.c.tried_at,
    )
    of_run = sa.case(
        (alerts.c.event.in_(ENDED), "The run ended"), else_="The run was out of contact"
    )
    title = sa.func.coalesce(findings.c.title, of_run)
    query = sa.select(runs.c.id, findings.c.id, title, alerts.c.destination, alerts.c.error)
    query = query.select_from(
        alerts.join(runs).outerjoin(findings, findings.c.key == alerts.c.finding_key)
    ).where(
        alerts.c.state == "failed",
        in_projects(projects),
        (alerts.c.tried_at > now - _SHOW_FAILURES_S) | ~recovered,
    )
    return [
        Failure(*row) for row in connection.execute(query.order_by(alerts.c.key.desc()).limit(50))
    ]
