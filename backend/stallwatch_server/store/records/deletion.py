"""Deleting a run: one small write hides it, and its job is refused from then on.

``store.purge`` removes its rows later.
"""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch._core.wire import Identity
from stallwatch_server.store.database import RefusedError, overwriting
from stallwatch_server.store.records.runs import find_run, run_by_key
from stallwatch_server.store.schema import alerts, processes, run_aliases, runs, tombstones

_DELETED_AT = sa.select(tombstones.c.deleted_at).where(
    *(tombstones.c[name] == sa.bindparam(name) for name in ("project", "kind", "id"))
)


class DeletedError(RefusedError):
    """``stray`` is a node that has only now turned out to be part of the deleted run."""

    def __init__(self, deleted_at: float | None = None, stray: Identity | None = None) -> None:
        super().__init__("the run was deleted")
        self.deleted_at, self.stray = deleted_at, stray


def delete_run(connection: sa.Connection, run_key: int, now: float) -> None:
    if (run := run_by_key(connection, run_key)) is None:
        return
    is_alias = run_aliases.c.run_key == run_key
    run_ids = [run.id, *connection.scalars(sa.select(run_aliases.c.id).where(is_alias))]
    connection.execute(run_aliases.delete().where(is_alias))
    process_ids = connection.scalars(
        sa.select(processes.c.id).where(processes.c.run_key == run_key)
    ).all()
    ids = [*(("run", one) for one in run_ids), *(("process", one) for one in process_ids)]
    _remember(connection, run.project, ids, now)
    connection.execute(alerts.delete().where(alerts.c.run_key == run_key))
    hidden = runs.update().where(runs.c.key == run_key)
    connection.execute(
        hidden.values(
            deleted_at=now,
            id=f"deleted {run_key}",  # no valid id has a space; the real one is free for a new job
            watched=False,
            verdicts=runs.c.verdicts + 1,  # discards a verdict that is on its way
        )
    )


def delete_stray(connection: sa.Connection, who: Identity, now: float) -> None:
    """A node's provisional run goes the way of its job's.

    Not one with steps: that is no provisional run, and a token for ingest may delete nothing.
    """
    if (run := find_run(connection, who.run_id)) is None:
        _remember(connection, who.project, [("run", who.run_id)], now)
    elif run.project == who.project and not run.steps:
        delete_run(connection, run.key, now)


def _remember(
    connection: sa.Connection, project: str, ids: list[tuple[str, str]], now: float
) -> None:
    rows = [{"project": project, "kind": kind, "id": one, "deleted_at": now} for kind, one in ids]
    connection.execute(overwriting(connection.dialect.name, tombstones, "deleted_at"), rows)


def refuse_if_deleted(
    connection: sa.Connection, process_id: str, who: Identity, origin_at: float
) -> None:
    """A job that was launched after the deletion may use the id again, for a new run."""

    def deleted_at(kind: str, one: str) -> float | None:
        found = connection.scalar(_DELETED_AT, {"project": who.project, "kind": kind, "id": one})
        return None if found is None else float(found)

    if (at := deleted_at("process", process_id)) is not None:
        raise DeletedError(at)
    launched_at = origin_at - (who.launched_before_s or 0)
    for run_id in filter(None, (who.run_id, who.shared_run_id)):
        if (at := deleted_at("run", run_id)) is None:
            continue
        # These may belong to the old job: a restarted process, and a node that joins it late.
        has_joined = run_id != who.run_id
        may_be_old = who.launched_before_s is None or has_joined
        if launched_at <= at or (may_be_old and find_run(connection, run_id) is None):
            raise DeletedError(at, who if has_joined else None)
