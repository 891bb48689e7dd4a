"""Tables as plain rows of float64, which is how a bundle carries them and the server keeps them."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any

from stallwatch._core import wire


def header_of(table: wire.Table) -> wire.Header:
    return wire.Header(table.kind, table.steps is not None, tuple(table.columns))


def rows_of(table: wire.Table) -> bytes:
    steps = [] if table.steps is None else [table.steps]
    columns: list[Any] = [table.at_s, *steps, *table.columns.values()]
    cells = [*chain.from_iterable(zip(*columns, strict=False))]
    try:
        return struct.pack(f"<{len(cells)}d", *cells)
    except struct.error:
        return struct.pack(f"<{len(cells)}d", *[math.nan if c is None else c for c in cells])


def is_finite(values: Iterable[float | None]) -> bool:
    return math.isfinite(sum(filter(None, values)))


class Bundler:
    """Collects the batches of one bundle."""

    def __init__(self) -> None:
        self._headers: dict[wire.Header, int] = {}
        self._parts: list[wire.Bundled] = []

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, batch: wire.Batch, packed: Iterable[tuple[wire.Header, str, bytes]] = ()) -> None:
        """Takes the batch apart. ``packed`` are more of its tables, with their lanes."""
        tables, batch.tables, packed = batch.tables, [], list(packed)
        for table in tables:
            # In packed rows, a logged NaN could not be told from a value that was not logged.
            if table.kind == "logged" and not all(map(is_finite, table.columns.values())):
                batch.tables.append(table)
            else:
                packed.append((header_of(table), table.lane, rows_of(table)))
        numbers = self._headers
        numbered = [(numbers.setdefault(h, len(numbers)), lane, rows) for h, lane, rows in packed]
        stall, batch.stall = wire.encode(batch.stall) if batch.stall else None, None
        self._parts.append(wire.Bundled(batch, numbered, stall))

    def bundle(self) -> wire.Bundle:
        return wire.Bundle(list(self._headers), self._parts)
