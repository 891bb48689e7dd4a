"""The bytes of a chunk: rows of one series, from any of its lanes, that arrived in one commit.

All little-endian. First come the counts of rows and of fields (uint16 each). Then, for each field,
its position in the series (uint16), its type as NumPy's letter, and whether one value stands for
all rows (a byte each). Then come the values, field by field. The first three fields are x less the
chunk's first x, the lane's number and the sender's key. NaN stands for unknown.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from stallwatch._core import wire

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Chunk = tuple[int, bytes]  # its first x, and its data

STEP_AXIS, TIME_AXIS = "step", "time"
TIME_COLUMN: Final = "time"  # on the step axis: when each row ended
LOGGED: Final = "logged"
# Since NaN stands for unknown, this series has the step of each logged value that was not finite.
NON_FINITE: Final = "non_finite"
SENDER = 0xFFFF  # can be read like the position of a column
_LANE, _X = 0xFFFE, 0xFFFD
_MAX_ROWS = 4096
_COUNTS, _FIELD = struct.Struct("<HH"), struct.Struct("<Hc?")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


# A lane, and its rows as the header describes them.
PackedTable = tuple[wire.Header, str, bytes]


def axis_of(header: wire.Header) -> str:
    return STEP_AXIS if header.has_steps else TIME_AXIS


def row_bytes(header: wire.Header) -> int:
    return 8 * (1 + header.has_steps + len(header.columns))


def unit_of(axis: str) -> int:
    """The usual distance in x between two rows."""
    return 1 if axis == STEP_AXIS else 1000


def block_of(axis: str) -> int:
    """No chunk crosses a multiple of this, so a range of x is found by ``x_first`` alone."""
    return 256 * unit_of(axis)


def is_wide(kind: str, column: str) -> bool:
    """Times, counters and the user's own values keep 64 bits."""
    return kind in (LOGGED, NON_FINITE) or column == TIME_COLUMN or column.endswith("_total")


@dataclass(frozen=True)
class Rows:
    """Rows of many lanes, in no order: ``values[i]`` is the column at ``positions[i]``."""

    lane: Ints
    x: Ints
    values: Floats

    def where(self, chosen: NDArray[Any]) -> Rows:
        """By a mask or by positions. Indexing would leave each column scattered in memory."""
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Rows(self.lane[chosen], self.x[chosen], self.values.take(chosen, axis=1))

    def plus(self, others: Sequence[Rows]) -> Rows:
        if not others:
            return self
        lanes, xs, values = zip(*((r.lane, r.x, r.values) for r in (self, *others)), strict=True)
        return Rows(np.concatenate(lanes), np.concatenate(xs), np.concatenate(values, axis=1))


def pack_positions(positions: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(positions)}H", *positions)


def positions_in(packed: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(packed) // 2}H", packed))


def rows_of(
    tables: Sequence[tuple[int, float, int, bytes]], axis: str, columns: int
) -> tuple[Rows, Ints]:
    """With the sender of each. A table is its sender, its origin, its lane and its packed rows.

    On the step axis, the last of the ``columns`` is not among those sent: it is the time.
    """
    senders, origins_at, lanes, parts = zip(*tables, strict=True)
    cells = np.frombuffer(b"".join(parts), "<f8").reshape(-1, 1 + columns).T
    counts = np.fromiter(map(len, parts), np.intp, len(parts)) // (8 * len(cells))
    times = np.array(origins_at).repeat(counts) + cells[0]
    x, values = times * 1000, cells[1:]
    if axis == STEP_AXIS:
        x, values = cells[1], np.concatenate([cells[2:], times[None]])
    rows = Rows(np.array(lanes).repeat(counts), x.astype(np.int64), values)
    return rows, np.array(senders).repeat(counts)


def narrowed(values: Floats) -> NDArray[np.float32]:
    return np.minimum(np.maximum(values, -_FLOAT32_MAX), _FLOAT32_MAX).astype("<f4")


def pack(
    rows: Rows, senders: Ints, positions: Sequence[int], wide: set[int], axis: str
) -> Iterator[tuple[int, int, bytes]]:
    """Yields (x_first, x_last, data) for each chunk."""
    order = np.argsort(rows.x, kind="stable")
    rows, senders = rows.where(order), senders[order]
    narrow = narrowed(rows.values)
    edges = [0, *(np.flatnonzero(np.diff(rows.x // block_of(axis))) + 1), len(order)]
    for block_start, block_end in zip(edges, edges[1:], strict=False):
        for start in range(block_start, block_end, _MAX_ROWS):
            part = slice(start, min(start + _MAX_ROWS, block_end))
            x = rows.x[part]
            fields = {
                _X: _narrowest(x - x[0]),
                _LANE: _narrowest(rows.lane[part]),
                SENDER: _narrowest(senders[part]),
                **{
                    position: rows.values[at, part] if position in wide else narrow[at, part]
                    for at, position in enumerate(positions)
                },
            }
            yield int(x[0]), int(x[-1]), _join(fields, len(x))


def _narrowest(numbers: Ints) -> NDArray[Any]:
    most = int(numbers.max())
    letter = "B" if most < 2**8 else "H" if most < 2**16 else "I" if most < 2**32 else "d"
    return numbers.astype(f"<{letter}")


def _join(fields: dict[int, NDArray[Any]], count: int) -> bytes:
    heads, bodies = [], []
    for position, values in fields.items():
        body = values.tobytes()
        once = body[: values.itemsize] * count == body
        heads.append(_FIELD.pack(position, values.dtype.char.encode(), once))
        bodies.append(body[: values.itemsize] if once else body)
    return b"".join((_COUNTS.pack(count, len(fields)), *heads, *bodies))


@dataclass(frozen=True)
class _Place:
    """A field's values start at ``fixed_bytes`` + ``bytes_per_row`` times the count of rows."""

    fixed_bytes: int
    bytes_per_row: int
    type: np.dtype[Any]
    once: bool

    def read(self, chunks: Sequence[bytes], counts: Sequence[int]) -> NDArray[Any]:
        fixed, each, size = self.fixed_bytes, self.bytes_per_row, self.type.itemsize
        pairs = zip(chunks, counts, strict=True)
        if self.once:
            parts = [data[fixed + each * n : fixed + each * n + size] * n for data, n in pairs]
        else:
            parts = [data[fixed + each * n : fixed + (each + size) * n] for data, n in pairs]
        return np.frombuffer(b"".join(parts), self.type)


@functools.lru_cache(maxsize=256)
def _places(heads: bytes) -> dict[int, _Place]:
    places, fixed_bytes, bytes_per_row = {}, _COUNTS.size + len(heads), 0
    for position, letter, once in _FIELD.iter_unpack(heads):
        kind = np.dtype(f"<{letter.decode()}")
        places[position] = _Place(fixed_bytes, bytes_per_row, kind, once)
        fixed_bytes += kind.itemsize * once
        bytes_per_row += kind.itemsize * (not once)
    return places


def unpack(chunks: Iterable[Chunk], positions: Sequence[int]) -> Rows:
    """A column that a chunk lacks is NaN. Chunks with the same fields are decoded together."""
    alike: dict[bytes, list[tuple[int, bytes, int]]] = {}
    total = 0
    for first, data in chunks:
        count, fields = _COUNTS.unpack_from(data)
        heads = data[_COUNTS.size : _COUNTS.size + fields * _FIELD.size]
        alike.setdefault(heads, []).append((first, data, count))
        total += count
    lane, x = np.empty((2, total), np.int64)
    values, end = np.empty((len(positions), total)), 0
    for heads, members in alike.items():
        firsts, bodies, counts = zip(*members, strict=True)
        places, part = _places(heads), slice(end, end := end + sum(counts))
        lane[part] = places[_LANE].read(bodies, counts)
        x[part] = np.repeat(firsts, counts) + places[_X].read(bodies, counts)
        for at, position in enumerate(positions):
            place = places.get(position)
            values[at, part] = place.read(bodies, counts) if place else np.nan
    return Rows(lane, x, values)
