"""What ended a run's attempts, how soon the next ones trained, and which form a restart loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from stallwatch._core.findings import Finding
from stallwatch_server.store.records.findings import finding_by_key
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.schema import findings

_IS_FAILURE = findings.c.kind.in_(("hang", "crash")) & (findings.c.severity != "info")
# A hang that the job got over did not end its attempt.
_HAS_LASTED = sa.func.coalesce(findings.c.closed_as, "").not_in(("recovered", "withdrawn"))


@dataclass(frozen=True)
class Restart:
    attempt: int  # the number of the one that failed
    finding_id: str
    title: str
    fault_at: float
    found_at: float
    started_at: float  # the next attempt
    next_step_at: float | None  # in that one or a later one


def failures_of(connection: sa.Connection, attempt_key: int) -> list[Finding]:
    query = sa.select(findings.c.key).where(findings.c.attempt_key == attempt_key)
    keys = connection.scalars(query.where(_IS_FAILURE, _HAS_LASTED)).all()
    return [finding_by_key(connection, key) for key in keys]


def latest_restarts(
    connection: sa.Connection, attempts: Sequence[Attempt], limit: int
) -> list[Restart]:
    """Newest first. An attempt from before first steps were timed gives none."""
    ended = attempts[-limit - 1 : -1]
    if not ended:
        return []
    fault_at = sa.func.coalesce(findings.c.began_at, findings.c.opened_at)
    query = sa.select(
        findings.c.attempt_key, findings.c.id, findings.c.title, fault_at, findings.c.opened_at
    ).where(findings.c.attempt_key.in_([a.key for a in ended]), _IS_FAILURE, _HAS_LASTED)
    # The earliest comes last, and stays.
    failures = {key: rest for key, *rest in connection.execute(query.order_by(fault_at.desc()))}
    found = []
    for attempt in reversed(ended):
        later = attempts[attempt.number + 1 :]
        trained = next((one for one in later if one.steps), None)
        if attempt.key in failures and (trained is None or trained.first_step_at):
            finding_id, title, began_at, found_at = failures[attempt.key]
            times = later[0].started_at, trained.first_step_at if trained else None
            found.append(Restart(attempt.number, finding_id, title, began_at, found_at, *times))
    return found


def open_loop(connection: sa.Connection, run_key: int) -> Finding | None:
    query = sa.select(findings.c.key).where(
        findings.c.run_key == run_key, findings.c.state == "open", findings.c.kind == "restart_loop"
    )
    key = connection.scalar(query)
    return None if key is None else finding_by_key(connection, key)


def attempts_in_loop(connection: sa.Connection, run_key: int, loop: Finding) -> list[int]:
    own = (findings.c.run_key == run_key, findings.c.loop_id == loop.id)
    return list(connection.scalars(sa.select(findings.c.attempt_key).where(*own).distinct()))


def join_loop(connection: sa.Connection, loop: Finding, failures: Sequence[Finding]) -> None:
    own = findings.update().where(findings.c.id.in_([failure.id for failure in failures]))
    connection.execute(own.values(loop_id=loop.id))
