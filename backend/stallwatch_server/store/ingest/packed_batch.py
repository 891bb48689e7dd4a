"""Batches as they wait for their commit: a few byte strings in place of hundreds of objects.

Those objects would leave the CPU's cache while they wait, and that doubles the cost of ingest.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from stallwatch._core import bundles, limits, phases, wire
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.series.packing import LOGGED, NON_FINITE, PackedTable, row_bytes

_STANDING_STILL_S = 2.0  # as soon as a watchdog looks
_reports_of = operator.attrgetter(*wire.REPORTS)


class PackedBatch(NamedTuple):
    at_s: float
    seq: int | None
    step: int
    identity: wire.Identity | None
    reports: dict[str, bytes]  # by kind, in their wire encoding
    tables: list[PackedTable]
    artifacts: dict[str, bytes]  # by request id, in their wire encoding
    process_id: str | None
    output: list[wire.OutputLine]
    is_stalled: bool  # it shows where a rank stands still
    is_news: bool  # it may bring an alarm
    is_urgent: bool
    seeks_ranks: bool


# So that equal headers share their memory, and are compared by identity.
_shared = functools.lru_cache(maxsize=1024)(lambda header: header)


def pack_batch(
    batch: wire.Batch, tables: list[PackedTable] | None = None, stall: bytes | None = None
) -> PackedBatch:
    """``tables`` and ``stall`` are what came packed."""
    if (batch.tables or tables or batch.artifacts or batch.output) and not batch.seq:
        raise RefusedError("a batch with tables, artifacts or output needs a seq of 1 or more")
    tables, status = tables or [], batch.status
    for table in batch.tables:
        if table.kind != NON_FINITE:
            tables.append(_pack_table(table))
        if table.kind == LOGGED and (marks := _non_finite_in(table)):
            tables.append(_pack_table(marks))
    given = zip(wire.REPORTS, _reports_of(batch), strict=False)
    reports = {kind: wire.encode(report) for kind, report in given if report is not None}
    if stall is not None:
        reports["stall"] = stall
    is_stalled = "stall" in reports or "testimony" in reports
    is_news = "ending" in reports or "testimony" in reports or _shows_a_fault(batch)
    return PackedBatch(
        batch.at_s,
        batch.seq,
        status.step if status else 0,
        batch.identity,
        reports,
        tables,
        {artifact.request_id: wire.encode(artifact) for artifact in batch.artifacts},
        batch.process_id,
        batch.output,
        is_stalled,
        is_news,
        is_stalled or is_news or (status is not None and status.phase_s >= _STANDING_STILL_S),
        batch.seeks_ranks,
    )


def pack_bundle(bundle: wire.Bundle) -> list[PackedBatch]:
    headers = list(map(_shared, bundle.headers))
    if any(header.kind == NON_FINITE for header in headers):
        raise RefusedError(f"only the server makes rows of {NON_FINITE!r}")
    sizes, packed = list(map(row_bytes, headers)), []
    for part in bundle.parts:
        tables = [
            (headers[number], lane, rows)
            for number, lane, rows in part.tables
            if number < len(sizes) and rows and not len(rows) % sizes[number]
        ]
        if len(tables) < len(part.tables):
            raise RefusedError("a packed table needs a header, and one or more whole rows")
        packed.append(pack_batch(part.batch, tables, part.stall))
    return packed


def _shows_a_fault(batch: wire.Batch) -> bool:
    if batch.gpus and any(gpu.lost or gpu.xids for gpu in batch.gpus):
        return True
    if (status := batch.status) is None or not (status.non_finite or status.quiet_s > 1):
        return False
    if any(spell.ago_s <= status.interval_s + 1 for spell in status.non_finite.values()):
        return True
    limit_s = limits.quiet_limit_s(status, status.stall_after_s or limits.DEFAULT_STALL_AFTER_S)
    is_working = not status.idle and limits.working_phase(status) not in phases.WAITING
    return is_working and status.quiet_s >= limit_s


def _non_finite_in(logged: wire.Table) -> wire.Table | None:
    """Only here can a logged NaN still be told from a value that was not logged."""
    rows_by_name = {
        name: {at for at, value in enumerate(values) if value and not math.isfinite(value)}
        for name, values in logged.columns.items()
        if not bundles.is_finite(values)
    }
    rows, steps = sorted(set().union(*rows_by_name.values())), logged.steps
    if not rows or steps is None:
        return None
    columns: dict[str, list[float | None]] = {
        name: [steps[at] if at in own else None for at in rows]
        for name, own in rows_by_name.items()
    }
    times = [logged.at_s[at] for at in rows]
    return wire.Table(NON_FINITE, logged.lane, times, columns, [steps[at] for at in rows])


def _pack_table(table: wire.Table) -> PackedTable:
    return _shared(bundles.header_of(table)), table.lane, bundles.rows_of(table)
