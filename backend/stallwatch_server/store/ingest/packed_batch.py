"""Batches as they wait for their commit: a few byte strings in place of hundreds of objects.

Those objects would leave the CPU's cache while they wait, and that doubles the cost of ingest.
"""

from __future__ import annotations

import functools
import math
import struct
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stallwatch._core import wire
from stallwatch_server.store.series.packing import (
    LOGGED,
    NON_FINITE,
    STEP_AXIS,
    TIME_AXIS,
    PackedTable,
    TableHeader,
)

_STANDING_STILL_S = 2.0  # as soon as a watchdog looks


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
    is_urgent: bool  # it may bring a hang or a crash
    first_step_at_s: float | None  # when step 1 ended, if its row is here
    seeks_ranks: bool


_header = functools.lru_cache(maxsize=256)(TableHeader)  # so that equal headers share their memory


def pack_batch(batch: wire.Batch) -> PackedBatch:
    reports = {
        kind: wire.encode(report)
        for kind in wire.REPORTS
        if (report := getattr(batch, kind)) is not None
    }
    step = batch.status.step if batch.status else 0
    tables = [_pack_table(table) for table in batch.tables if table.kind != NON_FINITE]
    marks = (_non_finite_in(table) for table in batch.tables if table.kind == LOGGED)
    tables += map(_pack_table, filter(None, marks))
    artifacts = {artifact.request_id: wire.encode(artifact) for artifact in batch.artifacts}
    rest = (reports, tables, artifacts, batch.process_id, batch.output, _is_urgent(batch))
    first = (t.at_s[0] for t in batch.tables if t.kind == "steps" and t.steps and t.steps[0] == 1)
    return PackedBatch(
        batch.at_s, batch.seq, step, batch.identity, *rest, next(first, None), batch.seeks_ranks
    )


def _is_urgent(batch: wire.Batch) -> bool:
    if any(getattr(batch, kind) is not None for kind in wire.ALARMS):
        return True
    return batch.status is not None and batch.status.phase_s >= _STANDING_STILL_S


def _non_finite_in(logged: wire.Table) -> wire.Table | None:
    """Only here can a logged NaN still be told from a value that was not logged."""
    rows_by_name = {
        name: {at for at, value in enumerate(values) if value and not math.isfinite(value)}
        for name, values in logged.columns.items()
        if not math.isfinite(sum(filter(None, values)))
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
    axis, steps = (TIME_AXIS, []) if table.steps is None else (STEP_AXIS, [table.steps])
    columns: list[Any] = [table.at_s, *steps, *table.columns.values()]
    cells = [*chain.from_iterable(zip(*columns, strict=False))]
    try:
        rows = struct.pack(f"{len(cells)}d", *cells)
    except struct.error:  # NumPy is slower, but takes None for NaN
        rows = np.array(cells, np.float64).tobytes()
    return PackedTable(_header(table.kind, axis, tuple(table.columns)), table.lane, rows)
