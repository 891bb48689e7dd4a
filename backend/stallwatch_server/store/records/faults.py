"""The findings that a job's side acts on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from stallwatch._core.findings import Finding, Kind
from stallwatch._core.wire import MAX_FAULTS
from stallwatch_server.store.records.findings import finding_by_key
from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.schema import attempts, findings, processes, runs

FAULTS: tuple[Kind, ...] = ("hang", "crash", "hardware", "restart_loop")
# A throttled GPU is slow, and no reason to take its host away.
_IS_FAULT = (
    findings.c.kind.in_(FAULTS)
    & (findings.c.severity != "info")
    & findings.c.cause.is_distinct_from("throttled")
)
_MAY_WORSEN = (findings.c.kind == "hardware") & (findings.c.severity == "warning")
# What a job knows a fault by. One that turns critical is news to it again.
_NAME = sa.case((_MAY_WORSEN, findings.c.id + " warning"), else_=findings.c.id)


@dataclass(frozen=True)
class Asker:
    run_id: str
    run_key: int
    attempt_key: int | None
    started_at: float


def last_hang(connection: sa.Connection, attempt_key: int) -> Finding | None:
    own = (findings.c.attempt_key == attempt_key, findings.c.kind == "hang")
    key = connection.scalar(sa.select(sa.func.max(findings.c.key)).where(*own))
    return None if key is None else finding_by_key(connection, key)


def count_faults(connection: sa.Connection, run_key: int) -> None:
    """Acknowledgements carry the count, so that a job asks for findings only when it rises."""
    news = sa.case(((findings.c.kind == "hardware") & ~_MAY_WORSEN, 2), else_=1)
    count = sa.select(sa.func.coalesce(sa.func.sum(news), 0))
    count = count.where(findings.c.run_key == run_key, _IS_FAULT)
    own = runs.update().where(runs.c.key == run_key)
    connection.execute(own.values(faults=count.scalar_subquery()))


def find_asker(connection: sa.Connection, process_id: str, project: str) -> Asker | None:
    query = sa.select(runs.c.id, runs.c.key, processes.c.attempt_key, processes.c.origin_at)
    query = query.join(processes, processes.c.run_key == runs.c.key)
    row = connection.execute(query.where(processes.c.id == process_id, in_projects([project])))
    return next((Asker(*values) for values in row), None)


def _concerns(asker: Asker) -> sa.ColumnElement[bool]:
    """Not those of an earlier go at the same run, as before a requeue."""
    was_alive = sa.exists().where(
        processes.c.attempt_key == findings.c.attempt_key, processes.c.heard_at >= asker.started_at
    )
    own = was_alive if asker.attempt_key is None else findings.c.attempt_key == asker.attempt_key
    return (
        (findings.c.run_key == asker.run_key)
        & (findings.c.opened_at >= asker.started_at)
        & (own | findings.c.attempt_key.is_(None))
        & _IS_FAULT
    )


def unheard_faults(
    connection: sa.Connection, asker: Asker, heard: Collection[str], limit: int
) -> dict[str, Finding]:
    """By the names that belong in ``heard``."""
    query = sa.select(findings.c.key, _NAME).where(_concerns(asker))
    latest = connection.execute(query.order_by(findings.c.key.desc()).limit(MAX_FAULTS)).all()
    unheard = [(key, name) for key, name in reversed(latest) if name not in heard]
    return {name: finding_by_key(connection, key) for key, name in unheard[:limit]}


def is_end_explained(connection: sa.Connection, asker: Asker) -> bool:
    """Whether the asker's attempt, or for a launcher the latest, has crashed or was ended."""
    latest = sa.select(sa.func.max(attempts.c.key)).where(attempts.c.run_key == asker.run_key)
    key = asker.attempt_key or connection.scalar(latest)
    ended_it = (findings.c.kind == "crash") | (
        (findings.c.kind == "hang") & (findings.c.closed_as == "killed")
    )
    own = findings.c.attempt_key.is_(None) | (findings.c.attempt_key == key)
    return bool(connection.scalar(sa.select(sa.exists().where(_concerns(asker), own, ended_it))))
