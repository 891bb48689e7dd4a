"""The stored cohort of a process that names its world: the world's id, and its first rank."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

PREFIX = "world "
_LABEL = re.compile(PREFIX + r"(\S+) from (\d{1,7})")


class WorldLabel(NamedTuple):
    id: str
    first_rank: int  # what the run calls the world's rank 0

    def __str__(self) -> str:
        return f"{self.prefix(self.id)}{self.first_rank}"

    @staticmethod
    def prefix(world_id: str) -> str:
        return f"{PREFIX}{world_id} from "

    @classmethod
    def parse(cls, cohort: str | None) -> WorldLabel | None:
        found = _LABEL.fullmatch(cohort or "")
        return cls(found[1], int(found[2])) if found else None


@functools.lru_cache(maxsize=4096)
def first_rank_of(cohort: str | None) -> int:
    label = WorldLabel.parse(cohort)
    return label.first_rank if label else 0
