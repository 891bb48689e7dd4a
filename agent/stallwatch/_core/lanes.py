"""A lane is whom a row of a series is about. Its name is stored and sent as text.

In `gpu` it is a GPU's UUID, and in `host` a host's name. The other lanes have parts.
"""

from __future__ import annotations

import functools
from typing import NamedTuple


class WorkerLane(NamedTuple):
    """A rank; in `replicas` with one of its replicas, and in `allocator` with a CUDA ordinal."""

    rank: int
    part: int | None = None

    def __str__(self) -> str:
        return str(self.rank) if self.part is None else f"{self.rank}/{self.part}"

    @classmethod
    @functools.lru_cache(maxsize=2**15)
    def parse(cls, lane: str) -> WorkerLane | None:
        rank, slash, part = lane.partition("/")
        if not rank.isdecimal() or (slash and not part.isdecimal()):
            return None
        return cls(int(rank), int(part) if slash else None)


class GpuProcessLane(NamedTuple):
    uuid: str
    pid: int

    def __str__(self) -> str:
        return f"{self.uuid}/{self.pid}"

    @classmethod
    def parse(cls, lane: str) -> GpuProcessLane | None:
        uuid, _, pid = lane.rpartition("/")
        return cls(uuid, int(pid)) if pid.isdecimal() else None


def natural_order(lane: str) -> list[tuple[int, str]]:
    """A sort key by which "10" comes after "9", and "0/10" after "0/9"."""
    return [(len(part), part) for part in lane.split("/")]
