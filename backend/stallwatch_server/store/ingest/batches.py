"""Stores what agents send: each numbered batch once, and the latest of each report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.columns import SeriesKind
from stallwatch._core.lanes import WorkerLane
from stallwatch_server.store.database import upsert
from stallwatch_server.store.ingest.packed_batch import PackedBatch
from stallwatch_server.store.ingest.registration import adopt_identity
from stallwatch_server.store.output.writing import OutputWriter
from stallwatch_server.store.records import requests
from stallwatch_server.store.records.deletion import DeletedError
from stallwatch_server.store.records.snapshots import CLOSED
from stallwatch_server.store.schema import attempts, processes, reports, runs
from stallwatch_server.store.series.catalog import Catalog
from stallwatch_server.store.series.chunks import ChunkWriter
from stallwatch_server.store.series.packing import PackedTable
from stallwatch_server.store.world_labels import first_rank_of

_BY_RANK: tuple[SeriesKind, ...] = (
    "steps", "replicas", "logged", "non_finite", "allocator", "process",
)  # fmt: skip
_REACHED, _AT = sa.bindparam("reached", type_=sa.BigInteger), sa.bindparam("at", type_=sa.Double)
_LIVE = sa.bindparam("live", type_=sa.Boolean)
_ADVANCE_ATTEMPT = (
    attempts.update()
    .where(attempts.c.key == sa.bindparam("own_key"))
    .values(
        steps=sa.case((attempts.c.steps < _REACHED, _REACHED), else_=attempts.c.steps), watched=True
    )
)
_ADVANCE_RUN = (
    runs.update()
    .where(runs.c.key == sa.bindparam("own_key"))
    .values(
        heard_at=sa.case((_LIVE | (runs.c.heard_at < _AT), _AT), else_=runs.c.heard_at),
        steps=sa.select(sa.func.coalesce(sa.func.sum(attempts.c.steps), 0))
        .where(attempts.c.run_key == runs.c.key)
        .scalar_subquery(),
        watched=_LIVE,
    )
)


@dataclass(frozen=True)
class Delivery:
    """Consecutive batches from one connection."""

    process_key: int
    batches: Sequence[PackedBatch]
    received_at: float
    replayed: bool = False  # from a spool: each batch counts as received when it was made

    def heard_at(self, batch: PackedBatch, origin_at: float) -> float:
        return min(origin_at + batch.at_s, self.received_at) if self.replayed else self.received_at

    @property
    def seeks_ranks(self) -> bool:
        return any(batch.seeks_ranks for batch in self.batches)

    @property
    def may_move_its_sender(self) -> bool:
        return any(batch.identity is not None for batch in self.batches)


@dataclass(slots=True)
class _Sender:
    """A process's row, as this transaction moves it on."""

    key: int
    id: str
    run_key: int
    attempt_key: int | None
    rank: int
    cohort: str | None
    origin_at: float
    acked_seq: int
    acked_at_s: float
    lost_batches: int
    heard_at: float
    stack_requests: int
    hang_verdict: dict[str, Any] | None
    faults: int
    step: int = 0


def store_deliveries(
    connection: sa.Connection, catalog: Catalog, deliveries: Sequence[Delivery]
) -> list[wire.Ack]:
    """One statement for each table, however many agents there are."""
    if not deliveries:
        return []
    _lock_runs(connection, deliveries)
    now = max(delivery.received_at for delivery in deliveries)
    chunks = ChunkWriter(connection, catalog, now)
    output = OutputWriter(connection, now)
    senders = _load_senders(connection, deliveries)
    if _adopt_identities(connection, chunks, deliveries):
        senders = _load_senders(connection, deliveries)
    latest: dict[tuple[int, str], dict[str, Any]] = {}
    first_steps: dict[int, float] = {}  # by attempt
    for delivery in deliveries:
        sender = senders[delivery.process_key]
        for batch in delivery.batches:
            heard_at = delivery.heard_at(batch, sender.origin_at)
            sender.heard_at = max(sender.heard_at, heard_at) if delivery.replayed else heard_at
            _keep_latest_reports(latest, sender.key, batch, heard_at)
            sender.step = max(sender.step, batch.step)
            if "facts" in batch.reports:
                _withdraw_outdated_orders(connection, sender)
            if batch.seq is not None and batch.seq > sender.acked_seq:
                sender.lost_batches += batch.seq - sender.acked_seq - 1
                sender.acked_seq, sender.acked_at_s = batch.seq, batch.at_s
                # One with no attempt is a parent that has turned out to be a launcher.
                if sender.attempt_key is not None:
                    for table in _in_runs_numbering(batch.tables, sender):
                        chunks.add(sender.key, sender.attempt_key, sender.origin_at, table)
                    output.add(sender.key, sender.attempt_key, sender.origin_at, batch.output)
                    if batch.first_step_at_s is not None:
                        ended_at = sender.origin_at + batch.first_step_at_s
                        first_steps.setdefault(sender.attempt_key, ended_at)
                    for request_id, body in batch.artifacts.items():
                        answerer = (sender.attempt_key, sender.rank)
                        requests.save_artifact(connection, request_id, *answerer, body)
    for attempt_key, ended_at in sorted(first_steps.items()):
        untimed = (attempts.c.key == attempt_key, attempts.c.first_step_at.is_(None))
        connection.execute(attempts.update().where(*untimed).values(first_step_at=ended_at))
    chunks.flush()
    output.flush()
    _write_reports(connection, list(latest.values()))
    live = {senders[d.process_key].run_key for d in deliveries if not d.replayed}
    _write_progress(connection, list(senders.values()), live)
    asked = requests.current(connection, now)
    found = _ranks_found(connection, deliveries)
    return [_ack(senders[d.process_key], asked, found.get(d.process_key)) for d in deliveries]


def _ranks_found(connection: sa.Connection, deliveries: Sequence[Delivery]) -> dict[int, bool]:
    """For each launcher that asks: whether a rank has been heard since it began."""
    if not (seekers := [d.process_key for d in deliveries if d.seeks_ranks]):
        return {}
    rank = processes.alias()
    has_ranks = sa.exists().where(
        rank.c.run_key == processes.c.run_key,
        rank.c.role == "rank",
        rank.c.heard_at >= processes.c.origin_at,
    )
    query = sa.select(processes.c.key, has_ranks).where(processes.c.key.in_(seekers))
    return {key: bool(found) for key, found in connection.execute(query)}


def note_closed(connection: sa.Connection, process_key: int, now: float) -> None:
    """Kept among its reports, as the one that the server makes for it."""
    if connection.scalar(sa.select(sa.exists().where(processes.c.key == process_key))):
        row = {"process_key": process_key, "kind": CLOSED, "at_s": now, "received_at": now}
        _write_reports(connection, [{**row, "body": b""}])


def _withdraw_outdated_orders(connection: sa.Connection, sender: _Sender) -> None:
    """A rank that began after a hang names its launcher, which may end before the next judgement.

    That judgement gives anew the orders that still hold.
    """
    hangs = (sender.hang_verdict or {}).get("hangs", ())
    is_later = any(sender.origin_at > hang.get("found_at", sender.origin_at) for hang in hangs)
    if is_later and first_rank_of(sender.cohort):
        own = runs.update().where(runs.c.key == sender.run_key)
        connection.execute(own.values(hang_verdict=None, verdicts=runs.c.verdicts + 1))


def _in_runs_numbering(tables: list[PackedTable], sender: _Sender) -> list[PackedTable]:
    """An agent knows only its rank in its own world."""
    if not first_rank_of(sender.cohort):
        return tables
    return [
        table._replace(lane=str(lane._replace(rank=sender.rank)))
        if table.header.kind in _BY_RANK and (lane := WorkerLane.parse(table.lane))
        else table
        for table in tables
    ]


def _lock_runs(connection: sa.Connection, deliveries: Sequence[Delivery]) -> None:
    """Another server may hold ranks of the same runs, or an earlier connection of the same rank.

    The lock covers sequence numbers and the numbering of lanes and columns. Taking it in the order
    of the keys rules out a deadlock.
    """
    keys = {delivery.process_key for delivery in deliveries}
    theirs = runs.c.key.in_(sa.select(processes.c.run_key).where(processes.c.key.in_(keys)))
    in_order = sa.select(runs.c.key).where(theirs).order_by(runs.c.key)
    connection.execute(in_order.with_for_update(key_share=True)).all()


def _load_senders(connection: sa.Connection, deliveries: Sequence[Delivery]) -> dict[int, _Sender]:
    keys = {delivery.process_key for delivery in deliveries}
    own = (processes.c[field.name] for field in fields(_Sender) if field.name in processes.c)
    query = sa.select(*own).add_columns(runs.c.stack_requests, runs.c.hang_verdict, runs.c.faults)
    query = query.join(runs, runs.c.key == processes.c.run_key).where(processes.c.key.in_(keys))
    rows = connection.execute(query.where(runs.c.deleted_at.is_(None)))
    senders = {row[0]: _Sender(*row) for row in rows}
    if len(senders) < len(keys):
        raise DeletedError
    return senders


def _adopt_identities(
    connection: sa.Connection, chunks: ChunkWriter, deliveries: Sequence[Delivery]
) -> bool:
    adopted = False
    for delivery in deliveries:
        for batch in delivery.batches:
            if batch.identity is None:
                continue
            # A backlog brings an old identity after the current one.
            newer = sa.exists().where(
                reports.c.process_key == delivery.process_key,
                reports.c.kind == "identity",
                reports.c.at_s >= batch.at_s,
            )
            overtaken = any(b.identity and b.at_s > batch.at_s for b in delivery.batches)
            if not overtaken and not connection.execute(sa.select(newer)).scalar():
                adopt_identity(connection, chunks, delivery.process_key, batch.identity)
                adopted = True
    return adopted


def _keep_latest_reports(
    latest: dict[tuple[int, str], dict[str, Any]], process_key: int, batch: PackedBatch, at: float
) -> None:
    for kind, body in batch.reports.items():
        key = (process_key, kind)
        if key not in latest or latest[key]["at_s"] <= batch.at_s:
            latest[key] = {
                "process_key": process_key,
                "kind": kind,
                "at_s": batch.at_s,
                "received_at": at,
                "body": body,
            }


def _write_reports(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    if rows:
        insert = upsert(connection, reports)
        if_newer = insert.on_conflict_do_update(
            index_elements=list(reports.primary_key),
            set_={name: insert.excluded[name] for name in ("at_s", "received_at", "body")},
            where=reports.c.at_s < insert.excluded.at_s,
        )
        connection.execute(if_newer, rows)


def _write_progress(connection: sa.Connection, senders: list[_Sender], live_runs: set[int]) -> None:
    """A run whose latest data is replayed is not watched: the replay has it judged."""
    moved = ("acked_seq", "acked_at_s", "lost_batches", "heard_at")
    connection.execute(
        processes.update().where(processes.c.key == sa.bindparam("own_key")),
        [{"own_key": s.key, **{name: getattr(s, name) for name in moved}} for s in senders],
    )
    steps: dict[int, int] = {}
    heard_at: dict[int, float] = {}
    for sender in senders:
        heard_at[sender.run_key] = max(heard_at.get(sender.run_key, 0.0), sender.heard_at)
        if sender.attempt_key is not None:
            steps[sender.attempt_key] = max(steps.get(sender.attempt_key, 0), sender.step)
    if steps:
        reached = [{"own_key": key, "reached": step} for key, step in sorted(steps.items())]
        connection.execute(_ADVANCE_ATTEMPT, reached)
    heard = [
        {"own_key": key, "at": at, "live": key in live_runs} for key, at in sorted(heard_at.items())
    ]
    connection.execute(_ADVANCE_RUN, heard)


def _ack(
    sender: _Sender, asked: dict[int | None, list[wire.Request]], has_ranks: bool | None
) -> wire.Ack:
    """A hang may end the job, so only the attempt that hangs and its launchers hear of it."""
    verdicts = (sender.hang_verdict or {}).get("hangs", ())
    own = (
        wire.HangVerdict(verdict["finding_id"], verdict["summary"])
        for verdict in verdicts
        if sender.id in verdict["launcher_ids"]
        # A restarted rank may take a seat that was left empty in the attempt that hung.
        or (
            verdict["attempt_key"] == sender.attempt_key
            and sender.origin_at <= verdict.get("found_at", sender.origin_at)
        )
    )
    of_attempt = asked.get(sender.attempt_key, ())
    wanted = [r for r in of_attempt if r.ranks is None or sender.rank in r.ranks]
    return wire.Ack(
        sender.acked_seq,
        sender.stack_requests,
        next(own, None),
        wanted,
        faults=sender.faults,
        has_ranks=has_ranks,
        was_hung=sender.attempt_key in (sender.hang_verdict or {}).get("recovered", ()),
    )
