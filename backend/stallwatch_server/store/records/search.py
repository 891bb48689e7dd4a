"""Read-only queries across runs, for the dashboard's lists."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.schema import attempts, findings, runs, series

Projects = Collection[str] | None  # None stands for all

RECENT_FAILURE_S = 86_400.0  # an older failure is history rather than trouble


@dataclass(frozen=True)
class Search:
    text: str = ""
    state: str = ""  # a run's state, or "trouble"
    project: str = ""


@functools.cache
def _urgency() -> sa.ColumnElement[int]:
    """Below 3 is trouble. It takes the parameter ``now``."""
    later = attempts.alias("later")
    superseded = sa.exists().where(
        later.c.run_key == findings.c.run_key, later.c.key > findings.c.attempt_key
    )
    alarmed = sa.exists().where(
        findings.c.run_key == runs.c.key,
        findings.c.state == "open",
        findings.c.severity != "info",
        ~superseded,
    )
    recent = runs.c.heard_at + RECENT_FAILURE_S > sa.bindparam("now")
    return sa.case(
        (runs.c.state == "hung", 0),
        ((runs.c.state == "running") & alarmed, 1),
        (runs.c.state.in_(("failed", "no_contact")) & recent, 2),
        (runs.c.state == "running", 3),
        else_=4,
    )


def _matching(search: Search) -> Iterator[sa.ColumnElement[bool]]:
    for word in search.text.split():
        tags = sa.cast(runs.c.tags, sa.Text)
        columns = (runs.c.name, runs.c.id, runs.c.owner, runs.c.project, tags, runs.c.note)
        yield sa.or_(*(column.icontains(word, autoescape=True) for column in columns))
    if search.state:
        yield _urgency() < 3 if search.state == "trouble" else runs.c.state == search.state
    if search.project:
        yield runs.c.project == search.project


def search_runs(
    connection: sa.Connection, projects: Projects, search: Search, now: float, rows: range
) -> list[str]:
    """Ids: troubled runs first, then live ones, then the newest."""
    query = sa.select(runs.c.id).where(in_projects(projects), *_matching(search))
    query = query.order_by(_urgency(), runs.c.key.desc()).offset(rows.start).limit(len(rows))
    return list(connection.execute(query, {"now": now}).scalars())


def count_runs(connection: sa.Connection, projects: Projects, search: Search, now: float) -> int:
    query = sa.select(sa.func.count()).select_from(runs)
    query = query.where(in_projects(projects), *_matching(search))
    return connection.execute(query, {"now": now}).scalar_one()


def project_names(connection: sa.Connection, projects: Projects) -> list[str]:
    query = sa.select(runs.c.project).where(in_projects(projects)).distinct()
    return sorted(connection.execute(query).scalars())


def series_kinds(connection: sa.Connection, attempt_key: int) -> dict[str, list[str]]:
    """The columns of each kind of series that an attempt has."""
    query = sa.select(series.c.kind, series.c.columns).where(series.c.attempt_key == attempt_key)
    return dict(connection.execute(query).all())
