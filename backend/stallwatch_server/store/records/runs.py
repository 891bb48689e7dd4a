"""Looking up runs and their attempts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import sqlalchemy as sa

from stallwatch_server.run_states import RunState
from stallwatch_server.store import bulk
from stallwatch_server.store.schema import attempts, processes, run_aliases, runs


@dataclass(frozen=True)
class Run:
    key: int
    id: str
    name: str
    project: str
    owner: str | None
    state: RunState
    world_size: int
    steps: int
    started_at: float
    heard_at: float
    muted: bool = False
    failing_rules: Sequence[str] = ()
    tags: Sequence[str] = ()
    note: str = ""
    token_revoked_at: float | None = None


class Watched(NamedTuple):
    """As little of a run as it takes to decide when to judge it."""

    key: int
    id: str
    state: RunState
    heard_at: float
    stalled_at: float
    news_at: float


@dataclass(frozen=True)
class Attempt:
    key: int
    number: int  # from 0
    world_size: int
    started_at: float
    steps: int
    watched: bool
    first_step_at: float | None = None


_KEPT = runs.c.deleted_at.is_(None)
_RUNS = sa.select(*(runs.c[field.name] for field in fields(Run))).where(_KEPT)
# Built once, here and in the other modules: building a query takes longer than running it.
_KEY, _ID = sa.bindparam("key", type_=sa.BigInteger), sa.bindparam("id", type_=sa.Text)
_BY_KEY = _RUNS.where(runs.c.key == _KEY)
_BY_ID = _RUNS.where(
    (runs.c.id == _ID)
    | runs.c.key.in_(sa.select(run_aliases.c.run_key).where(run_aliases.c.id == _ID))
)
_WATCHED = sa.select(*(runs.c[name] for name in Watched._fields)).where(_KEPT, runs.c.watched)
_FAILING = sa.select(runs.c.failing_rules).where(
    _KEPT, runs.c.watched, sa.cast(runs.c.failing_rules, sa.Text) != "[]"
)
_VERDICTS = sa.select(runs.c.verdicts).where(runs.c.key == _KEY)
_SET_VERDICT = (
    runs.update().where(runs.c.key == sa.bindparam("own_key")).values(verdicts=runs.c.verdicts + 1)
)
_ATTEMPTS = sa.select(attempts).where(attempts.c.run_key == _KEY).order_by(attempts.c.key)


def in_projects(projects: Collection[str] | None) -> sa.ColumnElement[bool]:
    """The runs that a viewer sees, which are never deleted ones. None stands for all projects."""
    return _KEPT if projects is None else _KEPT & runs.c.project.in_(sorted(projects))


def run_by_key(connection: sa.Connection, key: int) -> Run | None:
    row = connection.execute(_BY_KEY, {"key": key}).first()
    return None if row is None else Run(*row)


def find_run(connection: sa.Connection, run_id: str) -> Run | None:
    row = connection.execute(_BY_ID, {"id": run_id}).first()
    return None if row is None else Run(*row)


def list_runs(
    connection: sa.Connection,
    limit: int,
    before_key: int | None = None,
    projects: Collection[str] | None = None,
) -> list[Run]:
    query = _RUNS.where(in_projects(projects)).order_by(runs.c.key.desc()).limit(limit)
    if before_key is not None:
        query = query.where(runs.c.key < before_key)
    return [Run(*row) for row in connection.execute(query)]


def watched_runs(connection: sa.Connection) -> list[Run]:
    return [Run(*row) for row in connection.execute(_RUNS.where(runs.c.watched))]


def watched_briefly(connection: sa.Connection) -> list[Watched]:
    return sorted(map(Watched._make, bulk.fetch_all(connection, _WATCHED, {})))


def failing_rules(connection: sa.Connection) -> list[str]:
    """Each name once for each watched run on which that rule fails."""
    return [name for names in connection.scalars(_FAILING) for name in names]


def heard_at_of_runs_with(connection: sa.Connection, process_keys: list[int]) -> dict[int, float]:
    theirs = sa.select(processes.c.run_key).where(processes.c.key.in_(process_keys))
    query = sa.select(runs.c.key, runs.c.heard_at).where(runs.c.key.in_(theirs))
    return dict(connection.execute(query).all())


def count_lost_batches(connection: sa.Connection, run_key: int) -> int:
    own = (processes.c.run_key == run_key, processes.c.role == "rank")
    return int(connection.scalar(sa.select(sa.func.sum(processes.c.lost_batches)).where(*own)) or 0)


def count_by_state(
    connection: sa.Connection, projects: Collection[str] | None = None
) -> dict[str, int]:
    query = (
        sa.select(runs.c.state, sa.func.count()).where(in_projects(projects)).group_by(runs.c.state)
    )
    return dict(connection.execute(query).all())


def attempts_of(connection: sa.Connection, run_key: int) -> list[Attempt]:
    return [
        Attempt(
            row.key,
            number,
            row.world_size,
            row.started_at,
            row.steps,
            row.watched,
            row.first_step_at,
        )
        for number, row in enumerate(connection.execute(_ATTEMPTS, {"key": run_key}))
    ]


def verdicts_so_far(connection: sa.Connection, run_key: int) -> int | None:
    return connection.execute(_VERDICTS, {"key": run_key}).scalar()


def set_verdict(
    connection: sa.Connection, run: Run, state: RunState, hang_verdict: dict[str, Any] | None
) -> None:
    verdict = {"own_key": run.key, "state": state, "hang_verdict": hang_verdict}
    connection.execute(_SET_VERDICT, verdict)


def stop_watching(
    connection: sa.Connection, run: Run, attempt_keys: list[int], whole: bool
) -> None:
    """Unless something arrived since ``run`` was read."""
    silent = sa.exists().where(runs.c.key == run.key, runs.c.heard_at == run.heard_at)
    over = attempts.update().where(attempts.c.key.in_(attempt_keys))
    connection.execute((over.where(silent) if whole else over).values(watched=False))
    if whole:
        own = runs.update().where(runs.c.key == run.key, runs.c.heard_at == run.heard_at)
        connection.execute(own.values(watched=False))


def set_failing_rules(connection: sa.Connection, run_key: int, names: Collection[str]) -> None:
    own = runs.update().where(runs.c.key == run_key)
    connection.execute(own.values(failing_rules=sorted(names)))


def describe(connection: sa.Connection, run_key: int, **words: str | list[str]) -> None:
    """Sets its name, tags or note. An agent names a run only when it creates it."""
    connection.execute(runs.update().where(runs.c.key == run_key).values(words))


def set_muted(connection: sa.Connection, run_key: int, muted: bool) -> None:
    connection.execute(runs.update().where(runs.c.key == run_key).values(muted=muted))


def set_silence_reported(connection: sa.Connection, run_key: int, reported: bool) -> bool:
    """Whether that is a change."""
    other = runs.update().where(runs.c.key == run_key, runs.c.silence_reported != reported)
    return connection.execute(other.values(silence_reported=reported)).rowcount > 0
