"""Addressed alerts without their evidence, which is cheap enough to read several times a second."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from stallwatch._core.findings import Severity
from stallwatch_server.run_states import ENDED
from stallwatch_server.store.records.alerts import ALL_CLEARS, same_matter
from stallwatch_server.store.schema import alerts, findings, runs


@dataclass(frozen=True)
class Outline:
    key: int
    event: str
    created_at: float
    run_key: int | None
    server: str | None
    detail: str | None
    destination: str
    thread: str | None  # the Slack thread that it began or replied to
    shown: str | None
    shown_at: float | None
    run_name: str | None
    run_muted: bool | None
    finding_key: int | None
    kind: str | None
    cause: str | None
    severity: Severity | None
    title: str | None
    location: dict[str, object] | None
    confirmed_at: float | None
    resolved_at: float | None
    closed_as: str | None
    acknowledged_at: float | None
    finding_muted: bool | None
    # Of the word before it on the same matter.
    earlier_state: str | None
    earlier_thread: str | None
    all_clear_key: int | None  # the first after it

    @property
    def is_alarm(self) -> bool:
        return self.event not in ALL_CLEARS and self.event not in ENDED

    @property
    def is_muted(self) -> bool:
        return bool(self.run_muted or self.finding_muted)

    @property
    def is_orphan(self) -> bool:
        """An all-clear for an alarm that the destination has not had."""
        return self.event in ALL_CLEARS and self.earlier_state in ("failed", "dismissed", "muted")

    @property
    def replies_to(self) -> str | None:
        """A run that loses contact once more has a new incident."""
        return self.earlier_thread if self.finding_key or not self.is_alarm else None


_OTHER = alerts.alias()


def _of_earlier(column: str) -> sa.ScalarSelect[str]:
    query = sa.select(_OTHER.c[column]).where(same_matter(_OTHER), _OTHER.c.key < alerts.c.key)
    return query.order_by(_OTHER.c.key.desc()).limit(1).correlate(alerts).scalar_subquery()


ALL_CLEAR_KEY = (
    sa.select(sa.func.min(_OTHER.c.key))
    .where(same_matter(_OTHER), _OTHER.c.key > alerts.c.key, _OTHER.c.event.in_(ALL_CLEARS))
    .correlate(alerts)
    .scalar_subquery()
)
WITH_SUBJECTS = alerts.outerjoin(runs).outerjoin(findings, findings.c.key == alerts.c.finding_key)
_OUTLINES = (
    sa.select(
        *alerts.c["key", "event", "created_at", "run_key", "server", "destination", "finding_key"],
        *alerts.c["detail", "thread", "shown", "shown_at"],
        *findings.c["kind", "cause", "severity", "title", "location"],
        *findings.c["confirmed_at", "resolved_at", "closed_as", "acknowledged_at"],
        runs.c.name.label("run_name"),
        runs.c.muted.label("run_muted"),
        findings.c.muted.label("finding_muted"),
        _of_earlier("state").label("earlier_state"),
        _of_earlier("thread").label("earlier_thread"),
        ALL_CLEAR_KEY.label("all_clear_key"),
    )
    .select_from(WITH_SUBJECTS)
    .order_by(alerts.c.key)
)


def outlines(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> list[Outline]:
    """Oldest first."""
    return [Outline(**row._asdict()) for row in connection.execute(_OUTLINES.where(*where))]
