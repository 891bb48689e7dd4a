"""Findings, and what people have said about them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from stallwatch._core.findings import UNMENDED, Finding, Location, Suspect
from stallwatch_server.store.database import upsert
from stallwatch_server.store.records.runs import Run, in_projects, run_by_key
from stallwatch_server.store.schema import findings, runs

_MAX_ALARMS = 200
_SET_ELSEWHERE = ("loop_id", "acknowledged_at", "acknowledged_by", "muted")
_STANDS_ALONE = findings.c.loop_id.is_(None)  # a restart loop is listed in place of its failures
_OF_RUN = (
    sa.select(findings)
    .where(findings.c.run_key == sa.bindparam("key"))
    .order_by(findings.c.key.desc())
)
_KEYS = _OF_RUN.with_only_columns(findings.c.key).correlate(None)
_IN_ATTEMPT = findings.c.attempt_key.is_(None) | (findings.c.attempt_key == sa.bindparam("attempt"))
_NOTABLE = _OF_RUN.where(
    (((findings.c.state == "open") | findings.c.closed_as.in_(UNMENDED)) & _IN_ATTEMPT)
    | (findings.c.id == sa.bindparam("named"))
    | findings.c.key.in_(_KEYS.limit(sa.bindparam("newest")))
)


def _finding(row: Any) -> Finding:
    values = {field.name: getattr(row, field.name) for field in dataclasses.fields(Finding)}
    values["suspects"] = [Suspect(**suspect) for suspect in row.suspects]
    values["location"] = row.location and Location(**row.location)
    return Finding(**values)


def findings_of(connection: sa.Connection, run_key: int) -> list[Finding]:
    query = _OF_RUN.where(_STANDS_ALONE)
    return [_finding(row) for row in connection.execute(query, {"key": run_key})]


def notable_findings(
    connection: sa.Connection,
    run_key: int,
    attempt_key: int | None,
    newest: int,
    named: str | None,
) -> list[tuple[Finding, int | None]]:
    """Newest first, each with its attempt's key. A run may have thousands, with their stacks.

    These are those that the attempt has or ended with, the ``newest`` of all, and the one whose
    id is ``named``.
    """
    wanted = {"attempt": attempt_key, "newest": newest, "named": named}
    rows = connection.execute(_NOTABLE, {"key": run_key, **wanted})
    return [(_finding(row), row.attempt_key) for row in rows]


def attempt_key_of(connection: sa.Connection, run_key: int, finding_id: str) -> int | None:
    own = (findings.c.run_key == run_key, findings.c.id == finding_id)
    return connection.execute(sa.select(findings.c.attempt_key).where(*own)).scalar()


def open_findings(
    connection: sa.Connection, run_key: int, attempt_key: int | None
) -> list[Finding]:
    query = sa.select(findings).where(
        findings.c.run_key == run_key,
        findings.c.attempt_key == attempt_key,
        findings.c.state == "open",
    )
    return [_finding(row) for row in connection.execute(query)]


def alarms_of(connection: sa.Connection, run_key: int, attempt_key: int | None) -> list[Finding]:
    """The newest warnings and critical findings of an attempt, open or not."""
    query = _OF_RUN.where(_IN_ATTEMPT, findings.c.severity != "info", _STANDS_ALONE).limit(
        _MAX_ALARMS
    )
    rows = connection.execute(query, {"key": run_key, "attempt": attempt_key})
    found = ((_finding(row), row.attempt_key) for row in rows)
    return [finding for finding, key in found if not is_bygone(finding, key)]


def is_bygone(finding: Finding, attempt_key: int | None) -> bool:
    """A failed start or a restart loop belongs to no attempt, and so to none once it is over."""
    is_over = attempt_key is None and finding.state != "open"
    return is_over and finding.kind in ("crash", "restart_loop")


def count_open(
    connection: sa.Connection, projects: Collection[str] | None = None
) -> dict[tuple[str, str], int]:
    """By kind and severity, in runs that are still watched."""
    groups = (findings.c.kind, findings.c.severity)
    query = sa.select(*groups, sa.func.count()).join(runs, runs.c.key == findings.c.run_key)
    query = query.where(
        findings.c.state == "open", _STANDS_ALONE, runs.c.watched, in_projects(projects)
    ).group_by(*groups)
    return {(kind, severity): count for kind, severity, count in connection.execute(query)}


def save(connection: sa.Connection, run_key: int, attempt_key: int | None, finding: Finding) -> int:
    # PostgreSQL cannot store NUL in text, and a title may quote anything.
    values = {
        name: value.replace("\0", "") if isinstance(value, str) else value
        for name, value in vars(finding).items()
        if name not in _SET_ELSEWHERE
    }
    insert = upsert(connection, findings).values(run_key=run_key, attempt_key=attempt_key, **values)
    connection.execute(insert.on_conflict_do_update(index_elements=[findings.c.id], set_=values))
    own = sa.select(findings.c.key).where(findings.c.id == values["id"])
    return int(connection.execute(own).scalar_one())


def finding_by_key(connection: sa.Connection, key: int) -> Finding:
    return _finding(connection.execute(sa.select(findings).where(findings.c.key == key)).one())


def run_of(connection: sa.Connection, finding_id: str) -> Run | None:
    key = connection.scalar(sa.select(findings.c.run_key).where(findings.c.id == finding_id))
    return None if key is None else run_by_key(connection, key)


def set_acknowledged(
    connection: sa.Connection, finding_id: str, at: float | None, by: str | None = None
) -> None:
    """The first acknowledgement keeps its time and its name."""
    own = findings.update().where(findings.c.id == finding_id)
    if at is not None:
        own = own.where(findings.c.acknowledged_at.is_(None))
    connection.execute(own.values(acknowledged_at=at, acknowledged_by=None if at is None else by))


def set_muted(connection: sa.Connection, finding_id: str, muted: bool) -> None:
    connection.execute(findings.update().where(findings.c.id == finding_id).values(muted=muted))
