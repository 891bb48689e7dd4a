"""Which processes hear of a hang with their acknowledgements, on which `--on-hang` acts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch._core.findings import Finding
from stallwatch._core.wire import MAX_TEXT_CHARS, clip
from stallwatch_server.diagnosis.rules.hang import has_recovered
from stallwatch_server.snapshot import Process, Snapshot
from stallwatch_server.store.records.faults import last_hang


@dataclass
class _Order:
    finding_id: str
    summary: str
    found_at: float
    attempt_key: int
    launcher_ids: list[str]


class HangOrders:
    def __init__(self) -> None:
        self._orders: list[_Order] = []
        self._recovered: list[int] = []  # attempts whose hang is just over
        self._named_launchers: set[str] = set()  # by the ranks that they started

    def address(
        self,
        connection: sa.Connection,
        snapshot: Snapshot,
        attempt_key: int | None,
        hang: Finding | None,
    ) -> None:
        """Called for each attempt in turn. A launcher hears only of the latest that it started."""
        named = {rank.facts.launcher_id for rank in snapshot.ranks}
        launcher_ids = {launcher.id for launcher in snapshot.launchers if launcher.id in named}
        self._named_launchers |= launcher_ids
        if not launcher_ids:  # an older agent does not say
            launcher_ids = _possible_launchers(snapshot, snapshot.ranks) - self._named_launchers
        # A rank names its launcher only in its first batch.
        newcomers = (rank for rank in snapshot.ranks if "facts" not in rank.reported_at)
        moved_on = launcher_ids | _possible_launchers(snapshot, newcomers)
        for earlier in self._orders:
            earlier.launcher_ids = sorted(set(earlier.launcher_ids) - moved_on)
        if attempt_key is None:
            return
        if hang is not None and has_recovered(hang, snapshot):
            hang = None  # only its all-clear is still to come
            self._recovered.append(attempt_key)
        # Once one rank has acted on an order, it stands for the rest, though the hang has closed.
        if hang is None and snapshot.is_being_ended:
            hang = last_hang(connection, attempt_key)
            launcher_ids &= self._named_launchers
        elif hang is not None and snapshot.successors:  # a restarted role may hang before a step
            last = last_hang(connection, attempt_key)
            if last and last.state == "open" and last.opened_at > hang.opened_at:
                hang = None if has_recovered(last, snapshot) else last
        if hang is not None:
            restarted = (rank for ranks in snapshot.successors.values() for rank in ranks)
            launcher_ids -= {
                rank.facts.launcher_id for rank in restarted if rank.started_at > hang.opened_at
            }
            self._orders.append(
                _Order(hang.id, _summary(hang), hang.opened_at, attempt_key, sorted(launcher_ids))
            )

    def as_stored(self) -> dict[str, Any] | None:
        stored = {"hangs": list(map(asdict, self._orders)), "recovered": self._recovered}
        return {name: entries for name, entries in stored.items() if entries} or None


def _possible_launchers(snapshot: Snapshot, ranks: Iterable[Process]) -> set[str]:
    """A rank that names none may belong to any that began before it."""
    started_at = max((rank.started_at for rank in ranks), default=-math.inf)
    return {launcher.id for launcher in snapshot.launchers if launcher.started_at <= started_at}


def _summary(hang: Finding) -> str:
    place = f"\n  at {hang.location.file}:{hang.location.line}" if hang.location else ""
    return clip(f"{hang.title}{place}\n  {hang.advice}", MAX_TEXT_CHARS)
