"""Loads the processes of a run, with their latest reports."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.places import with_stages
from stallwatch_server.snapshot import Process, Snapshot, paced_s_of
from stallwatch_server.store import bulk
from stallwatch_server.store.idle_cache import IdleCache
from stallwatch_server.store.records import requests
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.schema import processes, reports
from stallwatch_server.store.series.windows import AttemptSeries
from stallwatch_server.store.stalls import decode_stall
from stallwatch_server.store.world_labels import first_rank_of

_COLUMNS = (
    "key", "editions", "id", "rank", "host", "pid", "origin_at", "heard_at", "acked_at_s",
    "cohort", "world_size",
)  # fmt: skip
_TYPES: dict[str, Any] = {
    "facts": wire.Facts,
    "layout": wire.Layout,
    "status": wire.Status,
    "ending": wire.Ending,
    "testimony": wire.Testimony,
    "memory": wire.Memory,
    "gpus": list[wire.Gpu],
}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **{kind: msgspec.msgpack.Decoder(type_).decode for kind, type_ in _TYPES.items()},
    "stall": decode_stall,
}

CLOSED = "closed"  # in place of a kind of report: the process closed its connection
_BY_RANK = operator.itemgetter(_COLUMNS.index("rank"), _COLUMNS.index("key"))
_FEW_PROCESSES = 500  # that one query may name


class _Said(NamedTuple):
    """A process's reports but its status. They are long, and rarely change."""

    editions: int
    reports: dict[str, Any]  # by kind, as are the times
    at_s: dict[str, float]
    received_at: dict[str, float]


_said: IdleCache[dict[int, _Said]] = IdleCache()  # by process


class _Queries:
    def __init__(self, *where: sa.ColumnElement[bool]) -> None:
        report = (reports.c.at_s, reports.c.received_at, reports.c.body)
        its_status = (reports.c.process_key == processes.c.key) & (reports.c.kind == "status")
        own = sa.select(*(processes.c[name] for name in _COLUMNS), *report)
        self.processes = own.select_from(processes.outerjoin(reports, its_status)).where(*where)
        others = sa.select(reports.c.process_key, reports.c.kind, *report)
        kinds = sorted({*_DECODERS, CLOSED} - {"status"})
        others = others.where(sa.or_(*(reports.c.kind == kind for kind in kinds)))
        self.reports = others.join(processes).where(*where)
        self.some_reports = others.where(
            reports.c.process_key.in_(sa.bindparam("keys", expanding=True))
        )


_OF_ATTEMPT = _Queries(processes.c.attempt_key == sa.bindparam("key"))
_LAUNCHERS = _Queries(processes.c.run_key == sa.bindparam("key"), processes.c.role == "launcher")


def _load(connection: sa.Connection, queries: _Queries, parent_key: int) -> list[Process]:
    rows = sorted(bulk.fetch_all(connection, queries.processes, {"key": parent_key}), key=_BY_RANK)
    by_process = _long_reports(connection, queries, parent_key, {row[0]: row[1] for row in rows})
    loaded = []
    for row in rows:
        key, _, process_id, rank, host, pid, origin_at, heard_at, acked_at_s, cohort, size = row[
            :11
        ]
        status_at_s, status_received_at, status = row[11:]
        _, known, times_s, arrivals = by_process[key]
        first, received_at = first_rank_of(cohort), arrivals.copy()
        reported_at = {kind: origin_at + at_s for kind, at_s in times_s.items()}
        said: dict[str, Any] = known | {"id": process_id, "world": range(first, first + size)}
        if status is not None:
            reported_at["status"], received_at["status"] = (
                origin_at + status_at_s,
                status_received_at,
            )
            said["status"], said["backlog_s"] = (
                _DECODERS["status"](status),
                status_at_s - acked_at_s,
            )
        if CLOSED in received_at:
            said["has_disconnected"] = received_at.pop(CLOSED) >= heard_at
        loaded.append(
            Process(rank, host, pid, origin_at, heard_at, reported_at, received_at, **said)
        )
    return loaded


def _long_reports(
    connection: sa.Connection, queries: _Queries, parent_key: int, editions: dict[int, int]
) -> dict[int, _Said]:
    """Reads and decodes only those that are new since the last call."""
    before = _said.get(connection, (queries, parent_key)) or {}
    current = {key: said for key, said in before.items() if editions.get(key) == said.editions}
    if new := {
        key: _Said(count, {}, {}, {}) for key, count in editions.items() if key not in current
    }:
        query = queries.some_reports if len(new) <= _FEW_PROCESSES else queries.reports
        found = connection.execute(query, {"key": parent_key, "keys": list(new)})
        for key, kind, at_s, received_at, body in found:
            if (said := new.get(key)) is None:
                continue
            said.received_at[kind] = received_at
            if kind != CLOSED:
                said.at_s[kind] = at_s
                if key in before and before[key].at_s.get(kind) == at_s:
                    said.reports[kind] = before[key].reports[kind]
                else:
                    said.reports[kind] = _DECODERS[kind](body)
        current |= new
    _said.put(connection, (queries, parent_key), current, is_costly=len(current) > _FEW_PROCESSES)
    return current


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
    paced_s = paced_s_of(ranks, attempt.world_size)
    series = AttemptSeries(connection, attempt.key, attempt.world_size, paced_s)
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
