"""Who is owed which word about an incident."""

from __future__ import annotations

from collections.abc import Callable

import sqlalchemy as sa

from stallwatch._core.findings import Closing
from stallwatch._core.wire import TOKEN_REVOKED
from stallwatch_server.incident import Change, Cleared, Ended, advance
from stallwatch_server.incident_wording import closing_event, is_closed
from stallwatch_server.run_states import ENDED, RunState
from stallwatch_server.store.records.alerts import (
    ALL_CLEARS,
    BACK_IN_CONTACT,
    GIVE_UP_S,
    MAX_AT_ONCE,
    NO_CONTACT,
    OWED_OR_TOLD,
    Alert,
    load,
    overdue,
)
from stallwatch_server.store.records.findings import finding_by_key, save
from stallwatch_server.store.schema import alerts, findings, processes, runs

HOLD_S = 8.0  # a profile takes about as long, unless steps are long


def queue(
    connection: sa.Connection,
    run_key: int,
    finding_key: int | None,
    event: str,
    now: float,
    held: bool = False,
    detail: str | None = None,
) -> None:
    """``held`` keeps it back a little, so that the message has the line that a profile finds."""
    about = {"run_key": run_key, "finding_key": finding_key, "event": event, "detail": detail}
    connection.execute(
        alerts.insert().values(**about, state="held" if held else "new", created_at=now)
    )


def record(
    connection: sa.Connection, run_key: int, attempt_key: int | None, change: Change, now: float
) -> None:
    """A change and the word about it are stored together, so neither can be lost alone."""
    key = save(connection, run_key, attempt_key, change.finding)
    if change.alert in ALL_CLEARS:  # or it would overtake an opening that waits for its line
        held = alerts.update().where(alerts.c.finding_key == key, alerts.c.state == "held")
        connection.execute(held.values(state="new"))
    if change.alert:
        awaits_line = change.question is not None and change.alert == "opened"
        queue(connection, run_key, key, change.alert, now, held=awaits_line)


def close_all(
    connection: sa.Connection, how: Closing, now: float | None, *where: sa.ColumnElement[bool]
) -> None:
    """For findings that no judgement will reach again. With no time, as of their last sighting."""
    keys = sa.select(findings.c.key, findings.c.run_key).where(findings.c.state == "open", *where)
    for key, run_key in connection.execute(keys).all():
        finding = finding_by_key(connection, key)
        at = finding.confirmed_at if now is None else now
        if change := advance(finding, Ended(how, at), at) or advance(finding, Cleared(), at):
            record(connection, run_key, None, change, at)


def catch_up(connection: sa.Connection, now: float) -> None:
    """After an unmuting: of what was held back, says what holds now, to those who do not know."""
    unmuted = (
        sa.select(alerts, runs.c.silence_reported, runs.c.token_revoked_at, runs.c.heard_at)
        .select_from(alerts.join(runs).outerjoin(findings, findings.c.key == alerts.c.finding_key))
        .where(alerts.c.state == "muted", alerts.c.event.not_in(ENDED))
        .where(~runs.c.muted, findings.c.muted.is_not(True))
        .order_by(alerts.c.key)
    )
    rows = connection.execute(unmuted).all()
    for row in rows:
        connection.execute(alerts.delete().where(alerts.c.key == row.key))
    for row in {(row.run_key, row.finding_key): row for row in rows}.values():
        if now - row.heard_at > GIVE_UP_S and row.event not in ALL_CLEARS:
            continue  # history by now
        if row.finding_key is None:
            queue_contact(connection, row.run_key, row.silence_reported, row.token_revoked_at, now)
        else:
            finding = finding_by_key(connection, row.finding_key)
            event = closing_event(finding) if is_closed(finding) else "opened"
            queue(connection, row.run_key, row.finding_key, event, now)


def queue_contact(
    connection: sa.Connection, run_key: int, is_silent: bool, revoked_at: float | None, now: float
) -> None:
    # On the alert, as a thread still shows it after the run has a token again.
    why = TOKEN_REVOKED if is_silent and revoked_at is not None else None
    queue(connection, run_key, None, NO_CONTACT if is_silent else BACK_IN_CONTACT, now, detail=why)


def queue_end(connection: sa.Connection, run_key: int, state: RunState, now: float) -> None:
    """Once, even if a late word has the run judged again. A run that is started anew ends anew."""
    started_at = sa.select(sa.func.max(processes.c.origin_at)).where(processes.c.run_key == run_key)
    is_told = sa.exists().where(
        alerts.c.run_key == run_key,
        alerts.c.event.in_(ENDED),
        alerts.c.created_at >= started_at.scalar_subquery(),
    )
    if not connection.execute(sa.select(is_told)).scalar():
        queue(connection, run_key, None, state, now)


def _unrouted(now: float | sa.ColumnElement[float]) -> sa.ColumnElement[bool]:
    has_waited = (alerts.c.state == "held") & (alerts.c.created_at <= now - HOLD_S)
    return (alerts.c.state == "new") | has_waited


_NOW = sa.bindparam("now", type_=sa.Double)
_NEED_ROUTING = sa.select(alerts.c.key).where(_unrouted(_NOW) | overdue(_NOW)).limit(1)


def need_routing(connection: sa.Connection, now: float) -> bool:
    return connection.execute(_NEED_ROUTING, {"now": now}).first() is not None


def route(connection: sa.Connection, wanted_by: Callable[[Alert], set[str]], now: float) -> None:
    """Addresses the new alerts, and gives up on those that have waited too long."""
    for alert in load(connection, MAX_AT_ONCE, _unrouted(now)):
        row = connection.execute(alerts.select().where(alerts.c.key == alert.key)).one()
        connection.execute(alerts.delete().where(alerts.c.key == alert.key))
        told = (
            set() if alert.is_end else _told(connection, row.run_key, row.finding_key, row.server)
        )
        # An all-clear goes to exactly those who heard the alarm, and nobody hears an alarm twice.
        for name in sorted(told if alert.is_all_clear else wanted_by(alert) - told):
            copy = {**row._asdict(), "destination": name, "state": "waiting"}
            del copy["key"]
            connection.execute(alerts.insert().values(copy))
    error = sa.func.coalesce(alerts.c.error, "not delivered in time")
    connection.execute(
        alerts.update().where(overdue(now)).values(state="failed", tried_at=now, error=error)
    )


def _told(
    connection: sa.Connection, run_key: int, finding_key: int | None, server: str | None = None
) -> set[str]:
    """The destinations whose latest word on this matter is an alarm."""
    query = sa.select(alerts.c.destination, alerts.c.event, alerts.c.state).where(
        alerts.c.run_key == run_key,
        alerts.c.finding_key == finding_key,
        alerts.c.server == server,
        alerts.c.destination.is_not(None),
        alerts.c.event.not_in(ENDED),
        alerts.c.state != "muted",
    )
    latest = {row.destination: row for row in connection.execute(query.order_by(alerts.c.key))}
    return {
        name
        for name, row in latest.items()
        if row.event not in ALL_CLEARS and row.state in OWED_OR_TOLD
    }
