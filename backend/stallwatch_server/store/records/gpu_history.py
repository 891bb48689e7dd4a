"""What is known of each GPU across runs, and what admins have said about GPUs and hosts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

import sqlalchemy as sa

from stallwatch._core.findings import Severity
from stallwatch_server.gpu_faults import Fault
from stallwatch_server.run_states import RunState
from stallwatch_server.store.database import overwriting
from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.schema import (
    attempts,
    findings,
    gpu_faults,
    gpu_findings,
    gpu_reviews,
    gpu_sightings,
    gpus,
    retired_hosts,
    runs,
)

MAX_FINDINGS = 10  # of a GPU's that speak against it, and as many of the rest

_Projects = Collection[str] | None


class Card(NamedTuple):
    """A GPU as one project's runs last reported it."""

    uuid: str
    project: str
    host: str
    gpu_index: int
    name: str | None
    memory_total_mib: float | None
    lost: bool
    simulated: bool
    seen_at: float
    last_attempt_key: int | None  # the last to use it, or else any that reported it and is kept


class RunLabel(NamedTuple):
    id: str
    name: str
    project: str
    owner: str | None
    state: RunState


class Alarm(NamedTuple):
    id: str
    severity: Severity
    state: Literal["open", "resolved"]
    title: str
    opened_at: float
    run_id: str
    run_name: str
    is_doubt: bool


class Review(NamedTuple):
    until: float
    at: float
    by: str | None


class Retirement(NamedTuple):
    host: str
    at: float
    by: str | None


_LABEL = [runs.c[name] for name in RunLabel._fields]


def cards(connection: sa.Connection) -> dict[str, list[Card]]:
    """By UUID, the newest report first."""
    last = (
        sa.select(gpu_sightings.c.attempt_key)
        .select_from(gpu_sightings.join(attempts).join(runs))
        .where(gpu_sightings.c.uuid == gpus.c.uuid, gpu_sightings.c.project == gpus.c.project)
        .where(in_projects(None))
        .order_by(gpu_sightings.c.used_at.desc())
        .limit(1)
    )
    found = defaultdict(list)
    query = sa.select(gpus, last.scalar_subquery()).order_by(gpus.c.seen_at.desc())
    for row in connection.execute(query):
        found[row.uuid].append(Card(*row))
    return found


def silent_users(connection: sa.Connection) -> dict[tuple[int, str], RunLabel]:
    """By attempt and UUID: the runs that were on a GPU when they lost contact."""
    later = attempts.alias("later")
    superseded = sa.exists().where(later.c.run_key == runs.c.key, later.c.key > attempts.c.key)
    query = sa.select(attempts.c.key, gpu_sightings.c.uuid, *_LABEL)
    query = query.select_from(runs.join(attempts).join(gpu_sightings)).where(
        runs.c.state == "no_contact", in_projects(None), ~superseded, gpu_sightings.c.used_at > 0
    )
    rows = connection.execute(query)
    return {(key, uuid): RunLabel(*run) for key, uuid, *run in rows}


def faults(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> dict[str, list[Fault]]:
    """By UUID, oldest first."""
    found = defaultdict(list)
    query = sa.select(gpu_faults).where(*where).order_by(gpu_faults.c.at, gpu_faults.c.number)
    for row in connection.execute(query):
        found[row.uuid].append(Fault(*row))
    return found


def memory_errors(connection: sa.Connection) -> dict[str, list[Fault]]:
    """The faults that tell how each GPU's counter stood."""
    has_risen = (gpu_faults.c.kind == "ecc") & (gpu_faults.c.number > 0)
    return faults(connection, (gpu_faults.c.kind == "ecc_count") | has_risen)


def runs_with_faults(connection: sa.Connection, projects: _Projects) -> dict[int, RunLabel]:
    named = runs.c.key.in_(sa.select(gpu_faults.c.run_key))
    query = sa.select(runs.c.key, *_LABEL).where(named, in_projects(projects))
    return {key: RunLabel(*run) for key, *run in connection.execute(query)}


def alarms(connection: sa.Connection, projects: _Projects) -> dict[str, list[Alarm]]:
    """By UUID, newest first."""
    age = sa.func.row_number().over(
        partition_by=(gpu_findings.c.uuid, gpu_findings.c.is_doubt), order_by=findings.c.key.desc()
    )
    aged = (
        sa.select(gpu_findings.c.uuid, *(findings.c[name] for name in Alarm._fields[:5]))
        .add_columns(runs.c.id.label("run_id"), runs.c.name, gpu_findings.c.is_doubt)
        .add_columns(age.label("age"))
        .select_from(gpu_findings.join(findings).join(runs, runs.c.key == findings.c.run_key))
        .where(in_projects(projects))
        .subquery()
    )
    newest = sa.select(aged).where(aged.c.age <= MAX_FINDINGS).order_by(aged.c.opened_at.desc())
    found = defaultdict(list)
    for uuid, *alarm, _ in connection.execute(newest):
        found[uuid].append(Alarm(*alarm))
    return found


def reviews(connection: sa.Connection) -> dict[str, Review]:
    return {uuid: Review(*rest) for uuid, *rest in connection.execute(sa.select(gpu_reviews))}


def set_review(connection: sa.Connection, uuid: str, review: Review | None) -> None:
    if review is None:
        connection.execute(gpu_reviews.delete().where(gpu_reviews.c.uuid == uuid))
    else:
        insert = overwriting(connection.dialect.name, gpu_reviews, *Review._fields)
        connection.execute(insert, {"uuid": uuid, **review._asdict()})


def retirements(connection: sa.Connection) -> dict[str, Retirement]:
    """By host, without those that have reported since."""
    back = sa.select(gpus.c.host).join(retired_hosts, retired_hosts.c.host == gpus.c.host)
    back = back.where(gpus.c.seen_at > retired_hosts.c.at).correlate(None)
    rows = connection.execute(sa.select(retired_hosts).where(retired_hosts.c.host.not_in(back)))
    return {row.host: Retirement(*row) for row in rows}


def retire(connection: sa.Connection, retirement: Retirement) -> None:
    insert = overwriting(connection.dialect.name, retired_hosts, "at", "by")
    connection.execute(insert, retirement._asdict())


def bring_back(connection: sa.Connection, host: str) -> None:
    connection.execute(retired_hosts.delete().where(retired_hosts.c.host == host))


def has_gpu(connection: sa.Connection, by: Literal["uuid", "host"], name: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(gpus.c[by] == name))))
