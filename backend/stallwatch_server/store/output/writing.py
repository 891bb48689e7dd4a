"""Stores lines, folded as they arrive, so that a page is as few rows for any number of ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store import locks
from stallwatch_server.store.database import upsert
from stallwatch_server.store.output import removal
from stallwatch_server.store.output.lines import FOLD_US, Content, Line, size_of, time_us
from stallwatch_server.store.schema import output_lines, output_totals

_FEW_DIGESTS = 500  # that one query may name
_UPDATE = output_lines.update().where(output_lines.c.key == sa.bindparam("own_key"))

_Printings = dict[Content, dict[int, list[int]]]  # for each process, the times that it printed it


@dataclass
class _Fold:
    line: Line
    last_us: int
    row: Any = None  # as it is stored, unless it is new
    has_grown: bool = False

    def take(self, process_key: int, at_us: int) -> None:
        self.line.times_us[process_key] = at_us
        self.line.at_us, self.last_us = min(self.line.at_us, at_us), max(self.last_us, at_us)
        self.has_grown = True


class OutputWriter:
    """Gathers the lines of one transaction."""

    def __init__(self, connection: sa.Connection, now: float) -> None:
        self._connection, self._now = connection, now
        self._by_attempt: dict[int, _Printings] = defaultdict(dict)

    def add(
        self, process_key: int, attempt_key: int, origin_at: float, lines: list[wire.OutputLine]
    ) -> None:
        for line in lines:
            printers = self._by_attempt[attempt_key].setdefault(Content.of(line), {})
            printers.setdefault(process_key, []).append(time_us(origin_at, line))

    def flush(self) -> None:
        for attempt_key, printings in sorted(self._by_attempt.items()):
            locks.lock_part(self._connection, locks.OUTPUT, attempt_key)
            _store(self._connection, attempt_key, printings, self._now)
        self._by_attempt.clear()


def _store(connection: sa.Connection, attempt_key: int, printings: _Printings, now: float) -> None:
    folds: dict[Content, list[_Fold]] = defaultdict(list)
    for row in _stored_near(connection, attempt_key, printings):
        line = Line.of(row)
        folds[line.content].append(_Fold(line, max(line.times_us.values()), row))
    new, grown, grown_bytes = [], [], 0
    for content, printers in printings.items():
        for process_key, times_us in printers.items():
            _fold_in(folds[content], content, process_key, times_us)
        for fold in (fold for fold in folds[content] if fold.has_grown):
            columns = fold.line.printer_columns()
            if fold.row is None:
                place = {"attempt_key": attempt_key, "digest": content.digest}
                new.append({**place, **content._asdict(), **columns})
                grown_bytes += size_of(content.text, columns["printers"])
            else:
                grown.append({"own_key": fold.row.key, **columns})
                grown_bytes += len(columns["printers"]) - len(fold.row.printers)
    for statement, rows in ((output_lines.insert(), new), (_UPDATE, grown)):
        if rows:
            connection.execute(statement, rows)
    total = upsert(connection, output_totals).values(
        attempt_key=attempt_key, stored_bytes=grown_bytes, stored_at=now
    )
    added = {"stored_bytes": output_totals.c.stored_bytes + grown_bytes, "stored_at": now}
    total = total.on_conflict_do_update(index_elements=[output_totals.c.attempt_key], set_=added)
    connection.execute(total)
    stored_bytes = removal.total_of(connection, attempt_key).stored_bytes
    removal.keep_within_limit(connection, attempt_key, stored_bytes)


def _stored_near(
    connection: sa.Connection, attempt_key: int, printings: _Printings
) -> Iterator[Any]:
    times_us = [at for printers in printings.values() for own in printers.values() for at in own]
    near = sa.select(output_lines).where(
        output_lines.c.attempt_key == attempt_key,
        output_lines.c.at_us.between(min(times_us) - FOLD_US, max(times_us) + FOLD_US),
    )
    digests = sorted({content.digest for content in printings})
    for start in range(0, len(digests), _FEW_DIGESTS):
        some = output_lines.c.digest.in_(digests[start : start + _FEW_DIGESTS])
        yield from connection.execute(near.where(some)).all()


def _fold_in(
    folds: list[_Fold], content: Content, process_key: int, times_us: Iterable[int]
) -> None:
    """A line that one rank repeats stays as many lines: its nth joins the others' nth."""
    folds.sort(key=lambda fold: fold.line.at_us)
    lacking = [fold for fold in reversed(folds) if process_key not in fold.line.times_us]
    for at_us in sorted(times_us):
        while lacking and lacking[-1].line.at_us < at_us - FOLD_US:
            lacking.pop()
        if lacking and lacking[-1].last_us <= at_us + FOLD_US:
            fold = lacking.pop()
        else:
            folds.append(fold := _Fold(Line(content, {}, at_us), at_us))
        fold.take(process_key, at_us)


def move_output(connection: sa.Connection, process_key: int, old_key: int, new_key: int) -> None:
    """For a rank that changes its attempt, as when the nodes of a job find each other."""
    printer = sa.func.coalesce(output_lines.c.only_printer, process_key)
    rows = sa.select(output_lines).where(
        output_lines.c.attempt_key == old_key, printer == process_key
    )
    printings: _Printings = {}
    shrunk, emptied, freed_bytes = [], [], 0
    for row in connection.execute(rows).all():
        line = Line.of(row)
        if (at_us := line.times_us.pop(process_key, None)) is None:
            continue
        printings.setdefault(line.content, {process_key: []})[process_key].append(at_us)
        freed_bytes += size_of(row.text, row.printers)
        if line.times_us:
            shrunk.append({"own_key": row.key, **line.printer_columns()})
            freed_bytes -= size_of(row.text, shrunk[-1]["printers"])
        else:
            emptied.append({"own_key": row.key})
    if not printings:
        return
    delete = output_lines.delete().where(output_lines.c.key == sa.bindparam("own_key"))
    for statement, values in ((_UPDATE, shrunk), (delete, emptied)):
        if values:
            connection.execute(statement, values)
    total = output_totals.update().where(output_totals.c.attempt_key == old_key)
    connection.execute(total.values(stored_bytes=output_totals.c.stored_bytes - freed_bytes))
    _store(connection, new_key, printings, removal.total_of(connection, old_key).stored_at)
