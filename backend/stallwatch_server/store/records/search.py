"""Read-only queries across runs, for the dashboard's lists."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from stallwatch_server.store.matching import fold, like, may_hold
from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.schema import attempts, findings, run_aliases, runs, series

Projects = Collection[str] | None  # None stands for all

RECENT_FAILURE_S = 86_400.0  # an older failure is history rather than trouble
MIN_ID_START_CHARS = 6  # fewer would match random ids by chance
_LINK = re.compile(r"/runs/([\w.-]*\w)")
_WORDS = runs.c.name + " " + runs.c.project + " " + sa.func.coalesce(runs.c.owner, "")
_WORDS = _WORDS + " " + runs.c.note
_TAGS_JSON = sa.cast(runs.c.tags, sa.Text)
_decode_tags = msgspec.json.Decoder(list[str]).decode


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


def _filters(projects: Projects, search: Search) -> Iterator[sa.ColumnElement[bool]]:
    yield in_projects(projects)
    if search.state:
        yield _urgency() < 3 if search.state == "trouble" else runs.c.state == search.state
    if search.project:
        yield runs.c.project == search.project


def _identified_by(connection: sa.Connection, word: str) -> sa.ColumnElement[bool]:
    """Lists show no ids, so one matches only if it is meant: whole, in a link or by its start."""
    link = _LINK.search(word)
    meant = link[1] if link else word
    form = "{}" if link or len(word) < MIN_ID_START_CHARS else "{}%"
    aliased = sa.select(run_aliases.c.run_key)
    aliased = aliased.where(like(connection, run_aliases.c.id, meant, form))
    return like(connection, runs.c.id, meant, form) | runs.c.key.in_(aliased)


def search_runs(
    connection: sa.Connection, projects: Projects, search: Search, now: float, rows: range
) -> tuple[list[str], int]:
    """The ids in these rows, and the count of all. Trouble is first, then live runs, then new."""
    query = sa.select(runs.c.id).where(*_filters(projects, search))
    query = query.order_by(_urgency(), runs.c.key.desc())
    words = list(dict.fromkeys(fold(search.text).split()))
    if not words:
        some = connection.scalars(query.offset(rows.start).limit(len(rows)), {"now": now})
        return list(some), _count(connection, projects, search, now)
    identified = [_identified_by(connection, word) for word in words]
    has_escapes = _TAGS_JSON.contains("\\", autoescape=True)
    query = query.add_columns(_WORDS, _TAGS_JSON, *identified).where(
        *(
            may_hold(connection, _WORDS + _TAGS_JSON, word) | has_escapes | is_identified
            for word, is_identified in zip(words, identified, strict=True)
        )
    )
    candidates: Sequence[Any] = connection.execute(query, {"now": now}).all()
    found = [(row, fold(" ".join([row[1], *_decode_tags(row[2])]))) for row in candidates]
    for by_id, word in enumerate(words, 3):
        found = [match for match in found if word in match[1] or match[0][by_id]]
    return [row.id for row, _ in found[rows.start : rows.stop]], len(found)


def tallies(connection: sa.Connection, projects: Projects, now: float) -> dict[str, int]:
    """How many runs there are in all, in trouble and running."""
    states = ("", "trouble", "running")
    return {s or "all": _count(connection, projects, Search(state=s), now) for s in states}


def _count(connection: sa.Connection, projects: Projects, search: Search, now: float) -> int:
    query = sa.select(sa.func.count()).select_from(runs).where(*_filters(projects, search))
    return connection.execute(query, {"now": now}).scalar_one()


def project_names(connection: sa.Connection, projects: Projects) -> list[str]:
    query = sa.select(runs.c.project).where(in_projects(projects)).distinct()
    return sorted(connection.execute(query).scalars())


def series_kinds(connection: sa.Connection, attempt_key: int) -> dict[str, list[str]]:
    """The columns of each kind of series that an attempt has."""
    query = sa.select(series.c.kind, series.c.columns).where(series.c.attempt_key == attempt_key)
    return dict(connection.execute(query).all())
