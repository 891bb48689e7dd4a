"""Loads the processes of a run, with their latest reports."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.places import with_stages
from stallwatch_server.snapshot import Process, Snapshot
from stallwatch_server.store.idle_cache import IdleCache
from stallwatch_server.store.records import requests
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.schema import processes, reports, runs
from stallwatch_server.store.series.windows import AttemptSeries
from stallwatch_server.store.world_labels import first_rank_of

_COLUMNS = (
    "key", "id", "rank", "host", "pid", "origin_at", "heard_at", "acked_at_s", "cohort",
    "world_size",
)  # fmt: skip
_TYPES: dict[str, Any] = {
    "facts": wire.Facts,
    "layout": wire.Layout,
    "status": wire.Status,
    "stall": wire.Stall,
    "ending": wire.Ending,
    "testimony": wire.Testimony,
    "memory": wire.Memory,
    "gpus": list[wire.Gpu],
}
_DECODERS = {kind: msgspec.msgpack.Decoder(type_).decode for kind, type_ in _TYPES.items()}
_EVERY_SECOND = ("status", "gpus")  # the others are long, and rarely change

CLOSED = "closed"  # in place of a kind of report: the process closed its connection
_FEW_PROCESSES = 500  # that one query may name

_Version = tuple[int, str, float]  # of a report: its process's key, its kind and its at_s
_decoded: IdleCache[dict[_Version, Any]] = IdleCache()


class _Queries:
    def __init__(self, *where: sa.ColumnElement[bool]) -> None:
        own = sa.select(*(processes.c[name] for name in _COLUMNS)).where(*where)
        self.processes = own.order_by(processes.c.rank, processes.c.key)
        version = sa.select(reports.c.process_key, reports.c.kind, reports.c.at_s)
        version = version.join(processes).where(*where)
        short_body = sa.case(
            (sa.or_(*(reports.c.kind == k for k in _EVERY_SECOND)), reports.c.body)
        )
        self.reports = version.add_columns(reports.c.received_at, short_body)
        self.bodies = version.add_columns(reports.c.body)


_OF_ATTEMPT = _Queries(processes.c.attempt_key == sa.bindparam("key"))
_LAUNCHERS = _Queries(processes.c.run_key == sa.bindparam("key"), processes.c.role == "launcher")


def _load(connection: sa.Connection, queries: _Queries, parent_key: int) -> list[Process]:
    listed = connection.execute(queries.reports, {"key": parent_key}).all()
    long = [(key, kind, at_s) for key, kind, at_s, _, body in listed if not body and kind in _TYPES]
    decoded = _long_reports(connection, queries, parent_key, long)
    by_process: dict[int, list[Any]] = {}
    for report in listed:
        by_process.setdefault(report[0], []).append(report)
    loaded = []
    rows = connection.execute(queries.processes, {"key": parent_key}).all()
    for key, process_id, rank, host, pid, origin_at, heard_at, acked_at_s, cohort, size in rows:
        reported_at, received_at, first = {}, {}, first_rank_of(cohort)
        said: dict[str, Any] = {"id": process_id, "world": range(first, first + size)}
        for _, kind, at_s, arrived_at, body in by_process.get(key, ()):
            if kind in _TYPES:
                reported_at[kind], received_at[kind] = origin_at + at_s, arrived_at
                said[kind] = _DECODERS[kind](body) if body else decoded[key, kind, at_s]
            if kind == "status":
                said["backlog_s"] = at_s - acked_at_s
            elif kind == CLOSED:
                said["has_disconnected"] = arrived_at >= heard_at
        loaded.append(
            Process(rank, host, pid, origin_at, heard_at, reported_at, received_at, **said)
        )
    return loaded


def _long_reports(
    connection: sa.Connection, queries: _Queries, parent_key: int, versions: list[_Version]
) -> dict[_Version, Any]:
    """Reads and decodes only those that are new since the last call."""
    known = _decoded.get(connection, (queries, parent_key)) or {}
    decoded = {version: known[version] for version in versions if version in known}
    if new := set(versions) - decoded.keys():
        keys, kinds = {key for key, _, _ in new}, {kind for _, kind, _ in new}
        query = queries.bodies.where(reports.c.kind.in_(kinds))
        if len(keys) <= _FEW_PROCESSES:
            query = query.where(reports.c.process_key.in_(keys))
        for key, kind, at_s, body in connection.execute(query, {"key": parent_key}):
            if (key, kind, at_s) in new:
                decoded[key, kind, at_s] = _DECODERS[kind](body)
    _decoded.put(connection, (queries, parent_key), decoded)
    return decoded


class Alarm(NamedTuple):
    received_at: float
    is_an_end: bool


_RECEIVED_AT = sa.func.max(reports.c.received_at).label("at")
_ALARMS = (
    sa.select(processes.c.run_key, _RECEIVED_AT, reports.c.kind)
    .select_from(reports.join(processes))
    .where(processes.c.run_key.in_(sa.select(runs.c.key).where(runs.c.watched)))
    .where(reports.c.kind.in_(wire.ALARMS))
    .group_by(processes.c.run_key, reports.c.kind)
    .order_by(_RECEIVED_AT)
)


def latest_alarms(connection: sa.Connection) -> dict[int, Alarm]:
    """By watched run. They are read from the database, since another server may have the ranks."""
    return {key: Alarm(at, kind == "ending") for key, at, kind in connection.execute(_ALARMS)}


def load_launchers(connection: sa.Connection, run_key: int) -> list[Process]:
    return _load(connection, _LAUNCHERS, run_key)


def load_snapshot(
    connection: sa.Connection,
    attempt: Attempt | None,
    launchers: list[Process],
    superseded: bool = False,
) -> Snapshot:
    """With no attempt, the command has started no rank so far.

    Windows, history and profiles are read when first used, so the connection must stay open.
    """
    if attempt is None:
        return Snapshot(0, [], launchers)
    ranks = _load(connection, _OF_ATTEMPT, attempt.key)
    if staged := with_stages({rank.rank: rank.layout for rank in ranks}):
        ranks = [dataclasses.replace(r, layout=staged.get(r.rank, r.layout)) for r in ranks]
    # Not those of an earlier or later go at the same run, as after a requeue.
    last_heard_at = max((rank.heard_at for rank in ranks), default=attempt.started_at)
    own = [
        launcher
        for launcher in launchers
        if launcher.started_at <= last_heard_at
        and launcher.reported_at.get("ending", math.inf) >= attempt.started_at
    ]
    series = AttemptSeries(connection, attempt.key)
    profiles = functools.cache(lambda: requests.profiles(connection, attempt.key))
    return Snapshot(
        attempt.world_size,
        ranks,
        own,
        series.windows,
        superseded,
        series.history,
        profiles=profiles,
    )
