"""Stores what agents send: each numbered batch once, and the latest of each report."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.columns import SeriesKind
from stallwatch._core.lanes import WorkerLane
from stallwatch_server.store import bulk, locks
from stallwatch_server.store.ingest.packed_batch import PackedBatch
from stallwatch_server.store.ingest.registration import adopt_identity
from stallwatch_server.store.ingest.senders import Sender, load_senders, write_progress
from stallwatch_server.store.output.writing import OutputWriter
from stallwatch_server.store.records import requests
from stallwatch_server.store.records.snapshots import CLOSED
from stallwatch_server.store.schema import processes, reports, runs
from stallwatch_server.store.series.catalog import Catalog
from stallwatch_server.store.series.packing import PackedTable
from stallwatch_server.store.series.writing import ChunkWriter
from stallwatch_server.store.world_labels import first_rank_of

_BY_RANK: tuple[SeriesKind, ...] = (
    "steps", "replicas", "logged", "non_finite", "allocator", "process",
)  # fmt: skip
_SAVE_IF_NEWER = bulk.upsert(reports, "reports.at_s < excluded.at_s")
_HAS_NEWER_IDENTITY = sa.select(
    sa.exists().where(
        reports.c.process_key == sa.bindparam("key"),
        reports.c.kind == "identity",
        reports.c.at_s >= sa.bindparam("at_s"),
    )
)
_FIRST_ROW = struct.Struct("<dd")  # its at_s and its step

_Report = tuple[int, str, float, float, bytes]  # as its row in the database


class Delivery(NamedTuple):
    """Consecutive batches from one process."""

    process_key: int
    batches: Sequence[PackedBatch]
    received_at: float
    replayed: bool = False  # from a spool: each batch counts as received when it was made


def store_deliveries(
    connection: sa.Connection, catalog: Catalog, deliveries: Sequence[Delivery]
) -> list[wire.Ack]:
    """One statement for each table, however many agents there are."""
    if not deliveries:
        return []
    keys = {delivery.process_key for delivery in deliveries}
    locks.lock_rows(connection, processes, keys)  # another server may hold an earlier connection
    now = max(delivery.received_at for delivery in deliveries)
    chunks = ChunkWriter(connection, catalog, now)
    output = OutputWriter(connection, now)
    senders = load_senders(connection, keys)
    if _adopt_identities(connection, chunks, deliveries, senders):
        senders = load_senders(connection, keys)
    latest: dict[tuple[int, str], _Report] = {}
    seekers = []
    for key, batches, received_at, replayed in deliveries:
        sender = senders[key]
        sender.run.is_live |= not replayed
        for batch in batches:
            made_at = sender.origin_at + batch.at_s
            heard_at = float(min(made_at, received_at) if replayed else received_at)
            sender.hear(batch, heard_at, replayed)
            for kind, body in batch.reports.items():
                if (key, kind) not in latest or latest[key, kind][2] <= batch.at_s:
                    latest[key, kind] = key, kind, batch.at_s, heard_at, body
            if batch.seeks_ranks:
                seekers.append(key)
            if batch.seq is not None and batch.seq > sender.acked_seq:
                sender.lost_batches += batch.seq - sender.acked_seq - 1
                sender.acked_seq, sender.acked_at_s = batch.seq, batch.at_s
                _store_contents(connection, chunks, output, sender, batch)
    chunks.flush()
    output.flush()
    _SAVE_IF_NEWER.run(connection, list(latest.values()))
    write_progress(connection, list(senders.values()))
    for key, kind in latest:
        if kind == "facts":
            _withdraw_outdated_orders(connection, senders[key])
    asked = requests.current(connection, now)
    found = _ranks_found(connection, seekers)
    return [_ack(senders[d.process_key], asked, found.get(d.process_key)) for d in deliveries]


def _store_contents(
    connection: sa.Connection,
    chunks: ChunkWriter,
    output: OutputWriter,
    sender: Sender,
    batch: PackedBatch,
) -> None:
    if sender.attempt_key is None:  # a parent that has turned out to be a launcher
        return
    tables = _in_runs_numbering(batch.tables, sender) if sender.cohort else batch.tables
    chunks.add(sender.key, sender.attempt_key, sender.origin_at, tables)
    if batch.output:
        output.add(sender.key, sender.attempt_key, sender.origin_at, batch.output)
    for header, _, rows in tables:
        if header.kind == "steps" and header.has_steps:
            at_s, step = _FIRST_ROW.unpack_from(rows)
            if step == 1:
                sender.first_step_at = sender.origin_at + at_s
    for request_id, body in batch.artifacts.items():
        requests.save_artifact(connection, request_id, sender.attempt_key, sender.rank, body)


def _ranks_found(connection: sa.Connection, seekers: list[int]) -> dict[int, bool]:
    """For each launcher that asks: whether a rank has been heard since it began."""
    if not seekers:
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
    own = processes.update().where(processes.c.key == process_key)
    if connection.execute(own.values(editions=processes.c.editions + 1)).rowcount:
        _SAVE_IF_NEWER.run(connection, [(process_key, CLOSED, now, now, b"")])


def _withdraw_outdated_orders(connection: sa.Connection, sender: Sender) -> None:
    """A rank that began after a hang names its launcher, which may end before the next judgement.

    That judgement gives anew the orders that still hold.
    """
    hangs = (sender.run.hang_verdict or {}).get("hangs", ())
    is_later = any(sender.origin_at > hang.get("found_at", sender.origin_at) for hang in hangs)
    if is_later and first_rank_of(sender.cohort):
        own = runs.update().where(runs.c.key == sender.run.key)
        connection.execute(own.values(hang_verdict=None, verdicts=runs.c.verdicts + 1))


def _in_runs_numbering(tables: list[PackedTable], sender: Sender) -> list[PackedTable]:
    """An agent knows only its rank in its own world."""
    if not first_rank_of(sender.cohort):
        return tables
    return [
        (header, str(worker._replace(rank=sender.rank)), rows)
        if header.kind in _BY_RANK and (worker := WorkerLane.parse(lane))
        else (header, lane, rows)
        for header, lane, rows in tables
    ]


def _adopt_identities(
    connection: sa.Connection,
    chunks: ChunkWriter,
    deliveries: Sequence[Delivery],
    senders: dict[int, Sender],
) -> bool:
    adopted = False
    for delivery in deliveries:
        for batch in delivery.batches:
            if batch.identity is None:
                continue
            if not adopted and senders[delivery.process_key].is_seated_as(batch.identity):
                continue
            # A backlog brings an old identity after the current one.
            own = {"key": delivery.process_key, "at_s": batch.at_s}
            overtaken = any(b.identity and b.at_s > batch.at_s for b in delivery.batches)
            if not overtaken and not connection.scalar(_HAS_NEWER_IDENTITY, own):
                adopt_identity(connection, chunks, delivery.process_key, batch.identity)
                adopted = True
    return adopted


def _ack(
    sender: Sender, asked: dict[int | None, list[wire.Request]], has_ranks: bool | None
) -> wire.Ack:
    """A hang may end the job, so only the attempt that hangs and its launchers hear of it."""
    if not (sender.run.hang_verdict or sender.attempt_key in asked):  # as nearly always
        run = sender.run
        return wire.Ack(
            sender.acked_seq, run.stack_requests, faults=run.faults, has_ranks=has_ranks
        )
    verdicts = (sender.run.hang_verdict or {}).get("hangs", ())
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
        sender.run.stack_requests,
        next(own, None),
        wanted,
        faults=sender.run.faults,
        has_ranks=has_ranks,
        was_hung=sender.attempt_key in (sender.run.hang_verdict or {}).get("recovered", ()),
    )
