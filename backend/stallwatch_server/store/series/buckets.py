"""Minimum, maximum, sum and count of one column, for each bucket of x and each lane.

A stored bucket is these four in turn, each with a little-endian float for every lane so far.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stallwatch_server.store.series.packing import Floats, Ints

_EMPTY = np.array([np.inf, -np.inf, 0.0, 0.0])[:, None]


@dataclass(frozen=True)
class Buckets:
    """An empty cell has a count of 0."""

    cells: Floats  # buckets by the four figures by lanes

    @classmethod
    def empty(cls, buckets: int, lanes: int) -> Buckets:
        return cls(np.full((buckets, 4, lanes), _EMPTY))

    @classmethod
    def always_empty(cls, buckets: int, lanes: int) -> Buckets:
        """Read-only, and it takes no memory."""
        return cls(np.broadcast_to(_EMPTY, (buckets, 4, lanes)))

    @property
    def low(self) -> Floats:
        return self.cells[:, 0]

    @property
    def high(self) -> Floats:
        return self.cells[:, 1]

    @property
    def total(self) -> Floats:
        return self.cells[:, 2]

    @property
    def count(self) -> Floats:
        return self.cells[:, 3]

    def add_values(self, bucket: Ints, lane: Ints, values: Floats) -> None:
        known, lanes, flat = np.isfinite(values), self.cells.shape[2], self.cells.ravel()
        places = bucket * (4 * lanes) + lane
        if not known.all():
            places, values = places[known], values[known]
        np.minimum.at(flat, places, values)
        np.maximum.at(flat[lanes:], places, values)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(flat[2 * lanes :], places, values)
        np.add.at(flat[3 * lanes :], places, 1.0)

    def add(self, other: Buckets) -> None:
        np.minimum(self.low, other.low, out=self.low)
        np.maximum(self.high, other.high, out=self.high)
        with np.errstate(over="ignore", invalid="ignore"):
            self.cells[:, 2:] += other.cells[:, 2:]

    def set_packed(self, bucket: int, first_lane: int, data: bytes, wide: bool) -> None:
        theirs = np.frombuffer(data, _dtype(wide)).reshape(4, -1)
        self.cells[bucket, :, first_lane : first_lane + theirs.shape[1]] = theirs

    def add_packed(self, stored: Iterable[tuple[int, bytes]], wide: bool) -> None:
        """Several stored buckets may go into one of these.

        They are added in a few large operations: each one gives up the GIL, and on a busy server
        waits to get it back.
        """
        layers: defaultdict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
        depths: Counter[int] = Counter()
        for bucket, data in stored:
            layers[depths[bucket], len(data)][bucket] = data
            depths[bucket] += 1
        for layer in layers.values():
            theirs = np.frombuffer(b"".join(layer.values()), _dtype(wide))
            theirs, numbers = theirs.reshape(len(layer), 4, -1), list(layer)
            unbroken = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
            rows = slice(numbers[0], numbers[-1] + 1) if unbroken else numbers
            ours = Buckets(self.cells[rows, :, : theirs.shape[2]])
            ours.add(Buckets(theirs))
            if not unbroken:  # then ours is a copy
                self.cells[rows, :, : theirs.shape[2]] = ours.cells

    def joined(self, starts: Ints) -> Buckets:
        """Wider buckets, each from one of ``starts`` up to the next."""
        if len(starts) == len(self.cells):
            return self
        cells = np.empty((len(starts), *self.cells.shape[1:]))
        cells[:, 0] = np.minimum.reduceat(self.low, starts)
        cells[:, 1] = np.maximum.reduceat(self.high, starts)
        with np.errstate(over="ignore", invalid="ignore"):
            cells[:, 2:] = np.add.reduceat(self.cells[:, 2:], starts)
        return Buckets(cells)

    def as_stored(self, wide: bool) -> Floats:
        with np.errstate(over="ignore"):
            return self.cells.astype(_dtype(wide), copy=False)


def _dtype(wide: bool) -> str:
    return "<f8" if wide else "<f4"
