"""The rows of processes, attempts and runs, as one transaction of ingest moves them on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store import bulk, locks
from stallwatch_server.store.ingest.packed_batch import PackedBatch
from stallwatch_server.store.records.deletion import DeletedError
from stallwatch_server.store.schema import attempts, processes, runs
from stallwatch_server.store.world_labels import WorldLabel


@dataclass(slots=True)
class SendersRun:
    key: int
    id: str
    project: str
    stack_requests: int
    hang_verdict: dict[str, Any] | None
    faults: int
    is_live: bool = False  # a run whose latest data is replayed is not watched
    heard_at: float = 0.0
    stalled_at: float = 0.0
    news_at: float = 0.0


@dataclass(slots=True)
class Sender:
    run: SendersRun
    key: int
    id: str
    attempt_key: int | None
    rank: int
    world_size: int
    cohort: str | None
    origin_at: float
    acked_seq: int
    acked_at_s: float
    lost_batches: int
    heard_at: float
    editions: int
    step: int = 0
    first_step_at: float | None = None

    def is_seated_as(self, who: wire.Identity) -> bool:
        """In the usual case only. It spares most ranks of a large job several queries."""
        run, is_plain = self.run, who.world is None and not WorldLabel.parse(self.cohort)
        return (
            is_plain
            and self.attempt_key is not None
            and not who.only_launches
            and (who.rank, who.world_size, who.project) == (self.rank, self.world_size, run.project)
            and {who.run_id, who.shared_run_id} <= {run.id, None}
        )

    def hear(self, batch: PackedBatch, at: float, replayed: bool) -> None:
        self.heard_at = max(self.heard_at, at) if replayed else at
        self.step = max(self.step, batch.step)
        self.editions += len(batch.reports) > ("status" in batch.reports)
        if batch.is_stalled:
            self.run.stalled_at = at
        if batch.is_news:
            self.run.news_at = at


def _later(table: sa.Table, name: str) -> str:
    old, new = f"{table.name}.{name}", f"incoming.{name}"
    return f"CASE WHEN {old} < {new} THEN {new} ELSE {old} END"


_MOVING = ("acked_seq", "acked_at_s", "lost_batches", "heard_at", "editions")
_SEAT = ("run_key", "key", "id", "attempt_key", "rank", "world_size", "cohort", "origin_at")
_PROCESSES = sa.select(*(processes.c[name] for name in (*_SEAT, *_MOVING))).where(
    processes.c.key.in_(sa.bindparam("keys", expanding=True))
)
_OF_RUN = ("key", "id", "project", "stack_requests", "hang_verdict", "faults")
_RUNS = sa.select(*(runs.c[name] for name in _OF_RUN)).where(
    runs.c.key.in_(sa.bindparam("keys", expanding=True)), runs.c.deleted_at.is_(None)
)
_ADVANCE_PROCESSES = bulk.update(processes, _MOVING, {name: f"incoming.{name}" for name in _MOVING})
_ADVANCE_ATTEMPTS = bulk.update(
    attempts, ["steps"], {"steps": _later(attempts, "steps"), "watched": "true"}
)
_ADVANCE_RUNS = bulk.update(
    runs,
    ["watched", "heard_at", "stalled_at", "news_at"],
    {
        "watched": "incoming.watched",
        "heard_at": "CASE WHEN incoming.watched THEN incoming.heard_at "
        f"ELSE {_later(runs, 'heard_at')} END",
        "stalled_at": _later(runs, "stalled_at"),
        "news_at": _later(runs, "news_at"),
        "steps": "(SELECT coalesce(sum(steps), 0) FROM attempts WHERE run_key = runs.key)",
    },
)


def load_senders(connection: sa.Connection, keys: Collection[int]) -> dict[int, Sender]:
    rows = bulk.fetch_all(connection, _PROCESSES, {"keys": list(keys)})
    found = connection.execute(_RUNS, {"keys": list({row[0] for row in rows})}).all()
    theirs = {row[0]: SendersRun(*row) for row in found}
    senders = {row[1]: Sender(theirs[row[0]], *row[1:]) for row in rows if row[0] in theirs}
    if len(senders) < len(keys):
        raise DeletedError
    return senders


def write_progress(connection: sa.Connection, senders: list[Sender]) -> None:
    """Last in its transaction: until the commit, other servers wait for the rows of these runs."""
    moved = [
        (s.key, s.acked_seq, s.acked_at_s, s.lost_batches, s.heard_at, s.editions) for s in senders
    ]
    _ADVANCE_PROCESSES.run(connection, moved)
    steps: dict[int, int] = {}
    first_steps: dict[int, float] = {}
    theirs: dict[int, SendersRun] = {}
    for sender in senders:
        theirs[sender.run.key] = run = sender.run
        run.heard_at = max(run.heard_at, sender.heard_at)
        if sender.attempt_key is not None:
            steps[sender.attempt_key] = max(steps.get(sender.attempt_key, 0), sender.step)
            if sender.first_step_at is not None:
                first_steps.setdefault(sender.attempt_key, sender.first_step_at)
    locks.lock_rows(connection, attempts, steps)
    _ADVANCE_ATTEMPTS.run(connection, list(steps.items()))
    for attempt_key, ended_at in first_steps.items():
        untimed = (attempts.c.key == attempt_key, attempts.c.first_step_at.is_(None))
        connection.execute(attempts.update().where(*untimed).values(first_step_at=ended_at))
    locks.lock_rows(connection, runs, theirs)
    heard = [(r.key, r.is_live, r.heard_at, r.stalled_at, r.news_at) for r in theirs.values()]
    _ADVANCE_RUNS.run(connection, heard)
