"""What one attempt says of each GPU that its ranks report, whether they use it or not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sqlalchemy as sa

from stallwatch._core.columns import Column
from stallwatch._core.findings import Cause
from stallwatch_server.diagnosis.rules.hardware import gpu_fault
from stallwatch_server.gpu_faults import Fault, FaultKind
from stallwatch_server.snapshot import Process, Snapshot
from stallwatch_server.store.records import gpu_history, gpu_surveys
from stallwatch_server.store.records.gpu_surveys import Alarm, Link, Sighting, Survey
from stallwatch_server.store.records.gpus import gpus_of, ranks_on
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.records.snapshots import load_snapshot
from stallwatch_server.store.series.catalog import Series, find_series
from stallwatch_server.store.series.charts import Downsampled, downsample

_COUNTER: Column = "ecc_uncorrected_total"
_POINTS = 8
_MAX_COUNT = 2**53
# A bug in a script names a GPU too, and says nothing against it.
_DOUBTS: tuple[Cause, ...] = ("compute", "throttled", "gpu_lost", "ecc", "xid")
_TOLD_BY_FINDINGS: dict[Cause | None, FaultKind] = {"gpu_lost": "lost", "ecc": "ecc"}


def survey_of(connection: sa.Connection, run_key: int, attempt: Attempt) -> Survey:
    snapshot = load_snapshot(connection, attempt, [])
    users = ranks_on(snapshot)
    alarms = [
        (alarm, _named_by(snapshot, alarm))
        for alarm in gpu_surveys.alarms_of(connection, attempt.key)
    ]
    faults = [*_reported(snapshot, alarms), *_memory_errors(connection, attempt.key)]
    # A CUDA error can tell what no reading did, and retention may have taken the readings.
    read = {(fault.uuid, fault.kind) for fault in faults}
    for alarm, uuids in alarms:
        meant = {alarm.gpu_uuid} & snapshot.gpus.keys() or uuids
        if (kind := _TOLD_BY_FINDINGS.get(alarm.cause)) and len(meant) == 1:
            uuid = str(*meant)
            if (uuid, kind) not in read:
                faults.append(Fault(uuid, kind, 0, f"finding:{alarm.key}", alarm.opened_at, None))
    used = {*users, *(uuid for _, uuids in alarms for uuid in uuids if snapshot.gpus[uuid][1].lost)}
    faults = [
        fault._replace(run_key=run_key)
        if fault.uuid in used and fault.kind != "ecc_count"
        else fault
        for fault in faults
    ]
    links = [
        Link(alarm.key, uuid, alarm.kind == "hardware" or alarm.cause in _DOUBTS)
        for alarm, uuids in alarms
        # That rule's finding has all of a host's faulty GPUs under the title of the worst.
        if alarm.rule != gpu_fault.RULE.name
        for uuid in uuids
    ]
    return Survey(attempt.key, list(_sightings(snapshot, users)), faults, links)


def _sightings(snapshot: Snapshot, users: Mapping[str, list[Process]]) -> Iterator[Sighting]:
    # A report is sent only when it changes, so it holds for as long as its rank is heard.
    seen_at: dict[str, float] = {}
    for process in snapshot.ranks:
        for gpu in process.gpus:
            seen_at[gpu.uuid] = max(seen_at.get(gpu.uuid, 0.0), process.heard_at)
    for uuid, (host, gpu) in snapshot.gpus.items():
        used_at = max((rank.heard_at for rank in users.get(uuid, ())), default=0.0)
        yield Sighting(host, gpu, seen_at[uuid], used_at)


def _named_by(snapshot: Snapshot, alarm: Alarm) -> set[str]:
    """An index names a GPU only within an attempt and, among containers, only for one rank."""

    def candidates(suspect: Mapping[str, Any]) -> set[str]:
        rank = snapshot.by_rank.get(suspect["rank"])
        own = gpus_of(snapshot, rank) if rank else ()
        there = by_place.get((suspect["host"], suspect["gpu"]), set())
        return (
            {gpu.uuid for gpu in own} & there
            or {alarm.gpu_uuid or ""} & there
            or there & snapshot.ranks_by_gpu.keys()
            or there
        )

    suspects = [suspect for suspect in alarm.suspects if suspect["gpu"] is not None]
    by_place: dict[tuple[str, int], set[str]] = {}
    for host, gpu in snapshot.gpus.values() if suspects else ():
        by_place.setdefault((host, gpu.index), set()).add(gpu.uuid)
    return {uuid for found in map(candidates, suspects) if len(found) == 1 for uuid in found}


def _reported(snapshot: Snapshot, alarms: list[tuple[Alarm, set[str]]]) -> Iterator[Fault]:
    """From every rank, since one that takes over a GPU knows nothing of its earlier Xids."""
    # Older agents give no times. The fault came no later than their report, or than its finding.
    found_at = {
        (alarm.gpu_uuid, alarm.cause): alarm.opened_at
        for alarm, _ in alarms
        if alarm.rule == gpu_fault.RULE.name
    }
    for process in snapshot.ranks:
        for gpu in process.gpus:
            events: list[tuple[FaultKind, int, float | None]]
            events = [("xid", xid, gpu.xid_at_s.get(xid)) for xid in gpu.xids]
            if gpu.lost or gpu.lost_at_s is not None:
                events.append(("lost", 0, gpu.lost_at_s))
            for kind, number, at_s in events:
                cause: Cause = "gpu_lost" if gpu.lost else "xid"
                source = f"{process.id} {at_s}"
                about_at = found_at.get((gpu.uuid, cause), process.reported_at["gpus"])
                at = about_at if at_s is None else process.started_at + at_s
                yield Fault(gpu.uuid, kind, number, source, min(at, process.heard_at), None)


def _memory_errors(connection: sa.Connection, attempt_key: int) -> Iterator[Fault]:
    """The counter falls only when the GPU is reset, which no running job survives."""
    source = find_series(connection, attempt_key, "gpu")
    if source is None or _COUNTER not in source.columns or not source.lanes:
        return
    if (whole := downsample(connection, source, [_COUNTER], _POINTS)) is None:
        return
    known, own = gpu_history.memory_errors(connection), f"attempt:{attempt_key}"
    lows, highs = whole.columns[_COUNTER].low.min(axis=0), whole.columns[_COUNTER].high.max(axis=0)
    for uuid, lane in source.lanes.items():
        low, high, earlier = lows[lane], highs[lane], known.get(uuid, [])
        if not (0 <= low <= high < _MAX_COUNT and (high or earlier)):
            continue
        stored = {(fault.kind, fault.number): fault for fault in earlier if fault.source == own}
        # One that it has stored need not be looked for again.
        if not any(kind == "ecc_count" for kind, _ in stored):
            at = _first_reached_at(connection, source, whole, lane, low)
            before = [0, *(fault.number for fault in earlier if fault.at <= at)]
            if int(low) != before[-1]:
                yield Fault(uuid, "ecc_count", int(low), own, at, None)
        if rise := stored.get(("ecc", int(high))):
            yield rise
        elif high > low:
            at = _first_reached_at(connection, source, whole, lane, high)
            yield Fault(uuid, "ecc", int(high), own, at, None)


def _first_reached_at(
    connection: sa.Connection, source: Series, found: Downsampled, lane: int, count: float
) -> float:
    """As exactly as retention has left it."""
    while True:
        bucket = int(np.argmax(found.columns[_COUNTER].high[:, lane] >= count))
        first = max(found.start + bucket * found.size, found.extent[0])
        last = found.start + (bucket + 1) * found.size - 1
        closer = downsample(connection, source, [_COUNTER], _POINTS, first, last)
        if closer is None or closer.size >= found.size:
            return min(last, found.extent[1]) / 1000
        found = closer
