"""Reads a stretch of an attempt's output."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store.matching import fold, may_hold
from stallwatch_server.store.output.lines import FOLD_US, Content, Line, time_us
from stallwatch_server.store.schema import output_lines, output_totals, processes, reports

MAX_ALIKE = 4  # more bars of one kind than this are shown as one
_FETCH_ROWS = 256
_FIGURES = re.compile(r"[\W\d_]+|(?<=\d)e(?=[+-]\d)|s/it|it/s")
_decode_lines = msgspec.msgpack.Decoder(list[wire.OutputLine]).decode


class Shown(NamedTuple):
    at_us: int
    content: Content
    ranks: list[int]
    alike: int = 0  # further ranks, whose bars differ from this one only in their figures


@dataclass(frozen=True)
class Selection:
    attempt_key: int
    rank: int | None = None
    search: str = ""


class OutputReader:
    def __init__(self, connection: sa.Connection, selection: Selection) -> None:
        self._connection, self._selection = connection, selection
        self.search = fold(selection.search).strip()
        own = [processes.c.attempt_key == selection.attempt_key]
        if selection.rank is not None:
            own.append(processes.c.rank == selection.rank)
        ranks = connection.execute(sa.select(processes.c.key, processes.c.rank).where(*own))
        self._ranks: dict[int, int] = {row.key: row.rank for row in ranks}
        total = sa.select(output_totals).where(output_totals.c.attempt_key == selection.attempt_key)
        self._total = connection.execute(total).first()
        self._unsettled = list(self._read_unsettled(own))

    @property
    def has_removed(self) -> bool:
        return self._total is not None and self._total.removed_to_us is not None

    def before(self, at_us: int, count: int) -> tuple[list[Shown], bool]:
        """The last lines before that time, and whether there are earlier ones."""
        lines, has_more = self._nearest(at_us, -1, count)
        return lines[::-1], has_more

    def starting(self, at_us: int, count: int) -> tuple[list[Shown], bool]:
        """The first lines from that time on, and whether there are later ones."""
        return self._nearest(at_us - 1, 1, count)

    def count(self, at_most: int) -> int:
        """Of all the selected lines. What several ranks printed is one line."""
        count, is_any_rank = len(self._unsettled), self._selection.rank is None
        query = self._rows().execution_options(yield_per=_FETCH_ROWS)
        with self._connection.execute(query) as rows:
            for row in rows:
                if count >= at_most:
                    break
                if self._matches(row.text) and (is_any_rank or self._shown(Line.of(row))):
                    count += 1
        return min(count, at_most)

    def _matches(self, text: str) -> bool:
        return not self.search or self.search in fold(text)

    def _nearest(self, edge_us: int, way: int, count: int) -> tuple[list[Shown], bool]:
        def distance(line: Shown) -> int:
            return way * (line.at_us - edge_us)

        found = sorted((line for line in self._unsettled if distance(line) > 0), key=distance)
        # One rank's lines go by its own times, which may be later than those of their rows.
        slack_us = 0 if self._selection.rank is None else FOLD_US
        at_us = output_lines.c.at_us
        query = self._rows().where(at_us > edge_us - slack_us if way > 0 else at_us < edge_us)
        query = query.order_by(at_us if way > 0 else at_us.desc())
        with self._connection.execute(query.execution_options(yield_per=_FETCH_ROWS)) as rows:
            for row in rows:
                least = way * (row.at_us - edge_us) - slack_us * (way < 0)
                if len(found) > count and least > distance(found[count]):
                    break
                line = self._shown(Line.of(row)) if self._matches(row.text) else None
                if line and distance(line) > 0:
                    bisect.insort(found, line, key=distance)
        if len(found) <= count:
            return found, False
        # The next page goes on from a time, so lines with equal times stay together.
        end = bisect.bisect_left(found, distance(found[count]), key=distance)
        return found[: end or count], True

    def _rows(self) -> sa.Select[tuple[object, ...]]:
        query = sa.select(output_lines)
        query = query.where(output_lines.c.attempt_key == self._selection.attempt_key)
        if self._selection.rank is not None:
            printer = output_lines.c.only_printer
            query = query.where(printer.is_(None) | printer.in_(self._ranks))
        if self.search:
            query = query.where(may_hold(self._connection, output_lines.c.text, self.search))
        return query

    def _shown(self, line: Line) -> Shown | None:
        keys = line.times_us.keys() & self._ranks.keys()
        if not keys:
            return None
        at_us = (
            line.at_us
            if self._selection.rank is None
            else min(map(line.times_us.__getitem__, keys))
        )
        return Shown(at_us, line.content, sorted(map(self._ranks.__getitem__, keys)))

    def _read_unsettled(self, own: list[sa.ColumnElement[bool]]) -> Iterator[Shown]:
        """They are each process's latest report, and so are folded here."""
        query = sa.select(processes.c.rank, processes.c.origin_at, reports.c.body).join(reports)
        query = query.where(*own, reports.c.kind == "unsettled").order_by(processes.c.rank)
        is_all_removed = self.has_removed and self._total and not self._total.stored_bytes
        kinds: dict[object, dict[Content, dict[int, int]]] = defaultdict(dict)
        for rank, origin_at, body in () if is_all_removed else self._connection.execute(query):
            seen: Counter[str] = Counter()
            for line in _decode_lines(body):
                if self._matches(line.text):
                    seen[shape := _FIGURES.sub("", line.text)] += 1
                    kind = kinds[shape, seen[shape]]
                    kind.setdefault(Content.of(line), {})[rank] = time_us(origin_at, line)
        for kind in kinds.values():
            lines = [Shown(max(times.values()), c, list(times)) for c, times in kind.items()]
            if len(lines) > MAX_ALIKE:
                lines = [lines[0]._replace(alike=sum(len(line.ranks) for line in lines[1:]))]
            yield from lines
