"""Copies what attempts have reported of their GPUs into tables that belong to the GPUs."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from stallwatch._core.findings import Cause, Kind
from stallwatch._core.wire import Gpu
from stallwatch_server.gpu_faults import Fault
from stallwatch_server.store import bulk
from stallwatch_server.store.database import overwriting, upsert
from stallwatch_server.store.schema import (
    attempts,
    findings,
    gpu_faults,
    gpu_findings,
    gpu_sightings,
    gpus,
    processes,
    reports,
    runs,
    surveyed_runs,
)

KEPT_ALIKE = 10  # faults of one GPU: a program can raise an Xid every second

_describe = operator.attrgetter("index", "name", "memory_total_mib", "lost", "simulated")
_DESCRIBE = bulk.upsert(gpus, "gpus.seen_at <= excluded.seen_at")
_SIGHT = bulk.upsert(gpu_sightings)
_CHANGED = (
    sa.select(runs.c.key, runs.c.project, runs.c.watched, runs.c.heard_at, runs.c.verdicts)
    .add_columns(surveyed_runs.c.attempts)
    .select_from(runs.outerjoin(surveyed_runs))
    .where(
        surveyed_runs.c.run_key.is_(None)
        | (surveyed_runs.c.heard_at != runs.c.heard_at)
        | (surveyed_runs.c.verdicts != runs.c.verdicts)
    )
)
_REPORTS_GPUS = sa.exists().where(
    reports.c.process_key == processes.c.key, reports.c.kind == "gpus"
)
_HEARD = (
    sa.select(processes.c.attempt_key, sa.func.sum(processes.c.acked_seq))
    .add_columns(sa.func.max(processes.c.heard_at))
    .where(processes.c.run_key == sa.bindparam("key"), _REPORTS_GPUS)
    .group_by(processes.c.attempt_key)
)
_JUDGED = (
    sa.select(findings.c.attempt_key, sa.func.max(findings.c.confirmed_at))
    .where(findings.c.run_key == sa.bindparam("key"))
    .group_by(findings.c.attempt_key)
)


class ChangedRun(NamedTuple):
    key: int
    project: str
    watched: bool
    heard_at: float
    verdicts: int
    versions: dict[str, str] | None  # of its attempts, when it was last surveyed


class Alarm(NamedTuple):
    key: int
    rule: str
    kind: Kind
    cause: Cause | None
    suspects: list[dict[str, Any]]
    opened_at: float
    gpu_uuid: str | None


class Sighting(NamedTuple):
    host: str
    gpu: Gpu
    seen_at: float
    used_at: float  # 0 if the attempt only reported it


class Link(NamedTuple):
    finding_key: int
    uuid: str
    is_doubt: bool


@dataclass(frozen=True)
class Survey:
    attempt_key: int
    sightings: list[Sighting]
    faults: list[Fault]
    links: list[Link]


def changed_runs(connection: sa.Connection) -> list[ChangedRun]:
    """Longest waiting first, but old runs last, since an upgrade finds thousands."""
    query = _CHANGED.where(runs.c.deleted_at.is_(None)).order_by(
        ~runs.c.watched & surveyed_runs.c.run_key.is_(None),
        sa.func.coalesce(surveyed_runs.c.surveyed_at, 0),
        runs.c.key.desc(),
    )
    return list(map(ChangedRun._make, connection.execute(query).all()))


def changed_run(connection: sa.Connection, run_key: int) -> ChangedRun | None:
    """Even if it is deleted."""
    row = connection.execute(_CHANGED.where(runs.c.key == run_key)).first()
    return None if row is None else ChangedRun(*row)


def attempt_versions(connection: sa.Connection, run_key: int) -> dict[str, str]:
    """By the key of each attempt that has GPUs, a text that changes when it does."""
    heard = connection.execute(_HEARD, {"key": run_key}).all()
    judged = dict(connection.execute(_JUDGED, {"key": run_key}).all()) if heard else {}
    return {str(key): f"{batches} {at} {judged.get(key)}" for key, batches, at in heard}


def alarms_of(connection: sa.Connection, attempt_key: int) -> list[Alarm]:
    query = sa.select(*(findings.c[name] for name in Alarm._fields[:-1]))
    # PostgreSQL cannot look into JSON that holds a NUL, as an error's message may.
    has_one = findings.c.kind == "hardware"
    query = query.add_columns(sa.case((has_one, findings.c.evidence["gpu_uuid"].as_string())))
    own = query.where(findings.c.attempt_key == attempt_key, findings.c.severity != "info")
    return [Alarm(*row) for row in connection.execute(own)]


def save(
    connection: sa.Connection,
    run: ChangedRun,
    surveys: Collection[Survey],
    versions: Mapping[str, str],
    now: float,
) -> None:
    if not connection.scalar(sa.select(sa.exists().where(runs.c.key == run.key))):
        return  # purged, or merged into another, since it was read
    for survey in surveys:
        if connection.scalar(sa.select(sa.exists().where(attempts.c.key == survey.attempt_key))):
            _save_sightings(connection, run.project, survey)
            _save_links(connection, survey)
            _save_faults(connection, survey.faults)
    state = {
        "heard_at": run.heard_at,
        "verdicts": run.verdicts,
        "surveyed_at": now,
        "attempts": versions,
    }
    insert = overwriting(connection.dialect.name, surveyed_runs, *state)
    connection.execute(insert, {"run_key": run.key, **state})


def _save_sightings(connection: sa.Connection, project: str, survey: Survey) -> None:
    described = [
        (gpu.uuid, project, host, *_describe(gpu), float(seen_at))
        for host, gpu, seen_at, _ in survey.sightings
    ]
    _DESCRIBE.run(connection, described)
    key, sightings = survey.attempt_key, survey.sightings
    _SIGHT.run(connection, [(key, one.gpu.uuid, project, float(one.used_at)) for one in sightings])


def _save_links(connection: sa.Connection, survey: Survey) -> None:
    """In place of the earlier ones, since a finding's suspects can change."""
    own = sa.select(findings.c.key).where(findings.c.attempt_key == survey.attempt_key)
    connection.execute(gpu_findings.delete().where(gpu_findings.c.finding_key.in_(own)))
    present = set(connection.scalars(own)) if survey.links else ()
    if rows := [link._asdict() for link in survey.links if link.finding_key in present]:
        connection.execute(gpu_findings.insert(), rows)


def _save_faults(connection: sa.Connection, faults: list[Fault]) -> None:
    """One that is known keeps its time. That its run used the GPU may come out later."""
    if not faults:
        return
    insert = upsert(connection, gpu_faults)
    with_user = insert.on_conflict_do_update(
        index_elements=list(gpu_faults.primary_key),
        set_={"run_key": sa.func.coalesce(insert.excluded.run_key, gpu_faults.c.run_key)},
    )
    connection.execute(with_user, list({f[:4]: f._asdict() for f in faults}.values()))
    xid = sa.case((gpu_faults.c.kind == "xid", gpu_faults.c.number), else_=0)
    age = sa.func.row_number().over(
        partition_by=(gpu_faults.c.uuid, gpu_faults.c.kind, xid), order_by=gpu_faults.c.at.desc()
    )
    aged = sa.select(*gpu_faults.primary_key, age.label("age"))
    theirs = aged.where(gpu_faults.c.uuid.in_({fault.uuid for fault in faults})).subquery()
    surplus = sa.select(*list(theirs.c)[:-1]).where(theirs.c.age > KEPT_ALIKE)
    connection.execute(gpu_faults.delete().where(sa.tuple_(*gpu_faults.primary_key).in_(surplus)))
