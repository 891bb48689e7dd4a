"""Collects rows of numbers from any of the agent's threads, and packs them as wire tables."""

from __future__ import annotations

import functools
import itertools
import operator
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from stallwatch._core.columns import Column, LoggedName, SeriesKind
from stallwatch._core.lanes import WorkerLane
from stallwatch._core.wire import MAX_COLUMNS, MAX_TABLES, Table

MAX_WAITING_ROWS = 100_000
TABLE_ROWS = 1024
MAX_CELLS = 100_000  # of nine bytes each
Row = dict[Column, float | None]


class Rows:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Any, ...]] = deque(maxlen=MAX_WAITING_ROWS)

    def add(
        self,
        kind: SeriesKind,
        at: float,
        values: Mapping[Column, float | None] | Mapping[LoggedName, float | None],
        *,
        step: int | None = None,
        lane: str | None = None,
        part: int | None = None,
    ) -> None:
        """``at`` is on the monotonic clock. With no ``lane``, it is this rank's, or its part's."""
        self._waiting.append(((kind, lane, part), at, step, values))

    def take(self, rank: int, origin: float, span_s: int = 1) -> list[list[Table]]:
        """The tables for one batch or, where they would not fit a message, for several.

        A lane's readings from each ``span_s`` seconds become one, once those are all there.
        """
        batches: list[list[Table]] = [[]]
        cells = 0
        for table in self._take_tables(rank, origin, span_s):
            size = len(table.at_s) * (len(table.columns) + 2)
            if batches[-1] and (cells + size > MAX_CELLS or len(batches[-1]) == MAX_TABLES):
                batches.append([])
                cells = 0
            batches[-1].append(table)
            cells += size
        return batches

    def _take_tables(self, rank: int, origin: float, span_s: int) -> list[Table]:
        grouped: defaultdict[Any, list[Any]] = defaultdict(list)
        for _ in range(len(self._waiting)):
            place, *row = self._waiting.popleft()
            grouped[place].append(row)
        for place, rows in grouped.items():
            if span_s > 1 and rows[0][1] is None:
                grouped[place] = self._summaries(place, rows, span_s)
        tables = []
        for (kind, lane, part), all_rows in grouped.items():
            for start in range(0, len(all_rows), TABLE_ROWS):
                times, steps, values = zip(*all_rows[start : start + TABLE_ROWS], strict=True)
                names = {name: None for row in values for name in row if row[name] is not None}
                for first in range(0, len(names), MAX_COLUMNS):
                    some = list(names)[first : first + MAX_COLUMNS]
                    tables.append(
                        Table(
                            kind,
                            str(WorkerLane(rank, part)) if lane is None else lane,
                            at_s=[max(at - origin, 0.0) for at in times],
                            columns={name: [row.get(name) for row in values] for name in some},
                            steps=None if steps[0] is None else list(steps),
                        )
                    )
        return tables

    def _summaries(self, place: object, rows: list[Any], span_s: int) -> list[Any]:
        current, summaries = time.monotonic() // span_s, []
        for span, group in itertools.groupby(rows, lambda row: row[0] // span_s):
            own = list(group)
            if span >= current and own[-1][0] % span_s < span_s - 1:
                self._waiting.extendleft((place, *row) for row in reversed(own))
            else:
                summaries.append((own[-1][0], None, _summary([values for _, _, values in own])))
        return summaries


def _summary(readings: list[Row]) -> Row:
    """Means, but for counters and peaks their last value, and for flags all that were set."""
    summary: Row = {}
    for name in {name: None for reading in readings for name in reading}:
        values = [value for reading in readings if (value := reading.get(name)) is not None]
        if not values:
            continue
        if name == "throttle_reasons":
            summary[name] = functools.reduce(operator.or_, map(int, values))
        elif name.endswith("_total") or name == "peak_mib":
            summary[name] = values[-1]
        else:
            summary[name] = sum(values) / len(values)
    return summary
