"""The single logged values that were NaN or infinite."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.series.charts import in_order
from stallwatch_server.store.series.chunks import read_rows
from stallwatch_server.store.series.packing import (
    LOGGED,
    NON_FINITE,
    STEP_AXIS,
    TIME_COLUMN,
    block_of,
)


class Value(NamedTuple):
    time: float
    step: int
    lane: str
    sign: int  # of an infinity; 0 for NaN


def non_finite_values(
    connection: sa.Connection, attempt_key: int, name: str, stretches: list[range]
) -> Iterator[Value]:
    """Those in these stretches of steps, as far as retention has left their rows."""
    marks, logged = (find_series(connection, attempt_key, kind) for kind in (NON_FINITE, LOGGED))
    if marks is None or logged is None:
        return
    block = block_of(STEP_AXIS)
    for steps in stretches:
        for first in range(max(steps.start, logged.raw_from), steps.stop, block):
            last = min(first + block, steps.stop) - 1
            marked = read_rows(connection, marks, [TIME_COLUMN, name], first, last)
            if not len(marked.x):
                continue
            # A stored NaN may also mean that nothing was logged, so only a mark tells.
            rows = in_order(read_rows(connection, logged, [name], first, last), logged)
            signs = {(x, lane): 1 if v > 0 else -1 for x, lane, [v] in rows if math.isinf(v)}
            for step, lane, (at, mark) in in_order(marked, marks):
                if first <= step <= last and not math.isnan(mark):
                    yield Value(at, step, lane, signs.get((step, lane), 0))
