"""Finds each process its run and attempt, and moves it when its identity changes."""

from __future__ import annotations

import functools
from typing import Any

import sqlalchemy as sa

from stallwatch._core.wire import Hello, Identity
from stallwatch_server.store.database import RefusedError, insert_one
from stallwatch_server.store.ingest import worlds
from stallwatch_server.store.output.writing import move_output
from stallwatch_server.store.records.deletion import refuse_if_deleted
from stallwatch_server.store.records.runs import find_run
from stallwatch_server.store.records.telling import close_all
from stallwatch_server.store.schema import alerts, attempts, findings, processes, run_aliases, runs
from stallwatch_server.store.series.writing import ChunkWriter
from stallwatch_server.store.world_labels import PREFIX, WorldLabel, first_rank_of

_ATTEMPTS_TO_CONSIDER = 16
# More is no delay on the way: a machine slept, or the server restarted with its clock changed.
MAX_DRIFT_S = 30.0

# Built once: all the ranks of a large job come at the same time.
_KEY = sa.bindparam("own_key", type_=sa.BigInteger)
_BY_ID = sa.select(processes).where(processes.c.id == sa.bindparam("id"))
_BY_KEY = sa.select(processes).where(processes.c.key == _KEY)
_PROJECT = sa.select(runs.c.project).where(runs.c.key == _KEY)
_WATCH = runs.update().where(runs.c.key == _KEY, ~runs.c.watched).values(watched=True)
_NEW_PROCESS = processes.insert()


def register(
    connection: sa.Connection, hello: Hello, now: float, replayed: bool = False
) -> tuple[int, int]:
    """Returns the process's key and last stored batch. One that is known keeps its place."""
    who, origin_at = hello.identity, now - hello.at_s
    refuse_if_deleted(connection, hello.process_id, who, origin_at)
    known = connection.execute(_BY_ID, {"id": hello.process_id}).first()
    if known is not None:
        _check_project(connection, known.run_key, who)
        if not replayed and abs(origin_at - known.origin_at) > MAX_DRIFT_S:
            own = processes.update().where(processes.c.key == known.key)
            connection.execute(own.values(origin_at=origin_at))
        return known.key, known.acked_seq
    # The provisional id: if the nodes have agreed on another, the first batch brings that about.
    run_key = _ensure_run(connection, who.run_id, who, origin_at)
    role = "launcher" if who.only_launches else hello.role
    seat = _find_seat(connection, run_key, who, origin_at) if role == "rank" else None
    row = {
        "id": hello.process_id,
        "run_key": run_key,
        "role": role,
        "world_size": who.world_size,
        "host": hello.host,
        "pid": hello.pid,
        "node": who.node,
        "origin_at": origin_at,
        "acked_seq": 0,
        "heard_at": origin_at if replayed else now,
        **(seat._asdict() if seat else {"rank": who.rank}),
    }
    if replayed:
        connection.execute(runs.update().where(runs.c.key == run_key).values(watched=False))
    return insert_one(connection, _NEW_PROCESS, row), 0


def adopt_identity(
    connection: sa.Connection, chunks: ChunkWriter, process_key: int, who: Identity
) -> None:
    process = connection.execute(_BY_KEY, {"own_key": process_key}).one()
    refuse_if_deleted(connection, process.id, who, process.origin_at)
    # A launcher that goes on to train names a world for itself.
    if process.role != "rank" and (who.only_launches or who.world is None):
        return
    _check_project(connection, process.run_key, who)
    if who.only_launches:
        demoted = processes.update().where(processes.c.key == process_key)
        connection.execute(demoted.values(role="launcher", attempt_key=None))
        _drop_if_empty(connection, process.attempt_key, process.run_key, None)
        if WorldLabel.parse(process.cohort):
            worlds.close_gaps(connection, process.attempt_key)
        return
    was = _identity_of(process)
    is_seated = (was.rank, was.world_size, was.world) == (who.rank, who.world_size, who.world)
    if not is_seated or process.role != "rank":
        _move(connection, chunks, process, process.run_key, who)
    if who.shared_run_id is not None:
        shared_key = _ensure_run(connection, who.shared_run_id, who, process.origin_at)
        if shared_key != process.run_key:
            _merge(connection, chunks, process.run_key, shared_key)


def _identity_of(process: Any) -> Identity:
    """As much of it as decides the process's seat."""
    label = WorldLabel.parse(process.cohort)
    return Identity(
        "stored",
        "",
        rank=process.rank - first_rank_of(process.cohort),
        world_size=process.world_size,
        node=process.node,
        cohort=process.cohort,
        world=label.id if label else None,
    )


def _check_project(connection: sa.Connection, run_key: int, who: Identity) -> None:
    """A token is checked against the hello's project, so a process can never leave that."""
    if connection.execute(_PROJECT, {"own_key": run_key}).scalar_one() != who.project:
        raise RefusedError("a process cannot change its project")


def _ensure_run(connection: sa.Connection, run_id: str, who: Identity, started_at: float) -> int:
    if (run := find_run(connection, run_id)) is not None:
        if run.project != who.project:
            raise RefusedError(f"the run {run_id} belongs to another project")
        connection.execute(_WATCH, {"own_key": run.key})
        return run.key
    insert = runs.insert().values(
        id=run_id,
        name=who.name,
        project=who.project,
        owner=who.owner,
        state="running",
        world_size=0,
        steps=0,
        started_at=started_at,
        heard_at=started_at,
        watched=True,
        stack_requests=0,
    )
    return insert_one(connection, insert)


def _find_seat(connection: sa.Connection, run_key: int, who: Identity, at: float) -> worlds.Seat:
    if who.world is None:
        key = _fitting_attempt(connection, run_key, who, at)
        found = None if key is None else worlds.seat(key, 0, who)
    else:
        found = worlds.seat_in_own_world(connection, run_key, who)
        found = found or worlds.seat_beside_others(connection, run_key, who, at)
    return found or worlds.seat(_open_attempt(connection, run_key, who, at), 0, who)


def _fitting_attempt(
    connection: sa.Connection, run_key: int, who: Identity, at: float
) -> int | None:
    """The attempt of the rank's own cohort, else the nearest in time with room.

    Restart counters cannot number attempts: they differ between the nodes of one job.
    """
    values: dict[str, object] = {"run": run_key, "size": who.world_size, "rank": who.rank, "at": at}
    values |= {"node": who.node, "cohort": who.cohort}
    for choice in _choices(who.cohort is not None, who.node is not None):
        if (key := connection.scalar(choice, values)) is not None:
            return int(key)
    return None


@functools.cache
def _choices(has_cohort: bool, has_node: bool) -> list[sa.Select[Any]]:
    def has_member(*where: sa.ColumnElement[bool]) -> sa.Exists:
        return sa.exists().where(processes.c.attempt_key == attempts.c.key, *where)

    def same_node(cohort_test: sa.ColumnElement[bool]) -> sa.Exists:
        return has_member(
            processes.c.node == (sa.bindparam("node") if has_node else None), cohort_test
        )

    at, cohort = sa.bindparam("at", type_=sa.Double), sa.bindparam("cohort", type_=sa.Text)
    names_no_world = ~sa.func.coalesce(processes.c.cohort, "").startswith(PREFIX)
    newest = sa.select(attempts.c.key).where(attempts.c.run_key == sa.bindparam("run"))
    newest = newest.order_by(attempts.c.key.desc())
    fitting = newest.where(
        attempts.c.key.in_(newest.limit(_ATTEMPTS_TO_CONSIDER).correlate(None)),
        ~has_member(processes.c.rank == sa.bindparam("rank")),
        has_member(processes.c.world_size == sa.bindparam("size"), names_no_world),
    )
    fitting = fitting.order_by(None).order_by(
        sa.func.abs(attempts.c.started_at - at), attempts.c.key.desc()
    )
    # A spool may be uploaded long after the attempt that it belongs to.
    choices = [fitting.where(attempts.c.watched | has_member(processes.c.heard_at > at))]
    if has_cohort:
        choices = [
            fitting.where(same_node(processes.c.cohort == cohort)),
            choices[0].where(~same_node(processes.c.cohort != cohort)),
        ]
    return [choice.limit(1) for choice in choices]


def _open_attempt(connection: sa.Connection, run_key: int, who: Identity, at: float) -> int:
    fresh = {"world_size": who.world_size, "hang_verdict": None}
    own = runs.update().where(runs.c.key == run_key).values(fresh)
    # Discards a verdict that is on its way, which could reopen what this attempt ends.
    connection.execute(own.values(verdicts=runs.c.verdicts + 1))
    _reconsider_findings(connection, run_key, at)
    insert = attempts.insert().values(
        run_key=run_key, world_size=who.world_size, started_at=at, steps=0, watched=True
    )
    return insert_one(connection, insert)


def _reconsider_findings(connection: sa.Connection, run_key: int, at: float) -> None:
    """A new attempt, even hours later, ends what was wrong with the earlier ones."""
    still_open = (findings.c.run_key == run_key, findings.c.state == "open")
    troubled = attempts.c.key.in_(sa.select(findings.c.attempt_key).where(*still_open))
    connection.execute(attempts.update().where(troubled).values(watched=True))
    # Those of a command that failed before any rank started have no attempt to be judged in.
    rankless = findings.c.attempt_key.is_(None) & (findings.c.kind != "restart_loop")
    close_all(connection, "retried", at, *still_open, rankless)


def _move(
    connection: sa.Connection, chunks: ChunkWriter, process: Any, run_key: int, who: Identity
) -> None:
    own = processes.update().where(processes.c.key == process.key)
    old_key = process.attempt_key
    connection.execute(own.values(attempt_key=None))
    seat = _find_seat(connection, run_key, who, process.origin_at)
    connection.execute(
        own.values(run_key=run_key, role="rank", world_size=who.world_size, **seat._asdict())
    )
    if old_key is None:  # it was a launcher
        return
    if seat.attempt_key != old_key:
        chunks.move(process.key, old_key, seat.attempt_key)
        move_output(connection, process.key, old_key, seat.attempt_key)
        _drop_if_empty(connection, old_key, run_key, seat.attempt_key)
    if WorldLabel.parse(process.cohort):
        worlds.close_gaps(connection, old_key)


def _drop_if_empty(
    connection: sa.Connection, key: int, run_key: int, successor_key: int | None
) -> None:
    """An attempt's findings go to its successor; with none, they can only be closed."""
    if connection.execute(sa.select(sa.exists().where(processes.c.attempt_key == key))).scalar():
        return
    orphans = findings.update().where(findings.c.attempt_key == key)
    if successor_key is None:
        close_all(connection, "withdrawn", None, findings.c.attempt_key == key)
    connection.execute(orphans.values(run_key=run_key, attempt_key=successor_key))
    connection.execute(attempts.delete().where(attempts.c.key == key))


def _merge(connection: sa.Connection, chunks: ChunkWriter, old_key: int, new_key: int) -> None:
    """Move a node's provisional run into the job's; its id goes on working as an alias."""
    members = sa.select(processes).where(processes.c.run_key == old_key).order_by(processes.c.key)
    for process in connection.execute(members.where(processes.c.role == "rank")).all():
        _move(connection, chunks, process, new_key, _identity_of(process))
    for table in (processes, findings, alerts, run_aliases):
        connection.execute(table.update().where(table.c.run_key == old_key).values(run_key=new_key))
    old_id = connection.execute(sa.select(runs.c.id).where(runs.c.key == old_key)).scalar_one()
    connection.execute(runs.delete().where(runs.c.key == old_key))
    connection.execute(run_aliases.insert().values(id=old_id, run_key=new_key))
