"""Everything that a rule may know about one attempt of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stallwatch._core import pacing, wire
from stallwatch._core.columns import Column, LoggedName, SeriesKind
from stallwatch._core.findings import Suspect
from stallwatch._core.places import Place, describe_places

FRESH_S = 5.0  # of a status that comes every second
TIME_SPAN_S = 300  # of a window over time

ColumnName = Column | LoggedName


@dataclass(slots=True)  # not frozen, which would take three times as long to make one
class Process:
    """A rank or a launcher, with its latest reports. Times are on the server's clock."""

    rank: int = 0
    host: str = ""
    pid: int = 0
    started_at: float = 0.0
    heard_at: float = 0.0  # from the process or its witness
    reported_at: Mapping[str, float] = field(default_factory=dict)  # when each report was made
    received_at: Mapping[str, float] = field(default_factory=dict)
    facts: wire.Facts = field(default_factory=wire.Facts)
    status: wire.Status = field(default_factory=wire.Status)
    stall: wire.Stall | None = None
    ending: wire.Ending | None = None
    testimony: wire.Testimony | None = None
    gpus: Sequence[wire.Gpu] = ()  # those it samples, not those it uses
    backlog_s: float = 0.0  # how far its rows lag behind its status, as after an outage
    id: str = ""  # from its hello
    layout: wire.Layout = field(default_factory=wire.Layout)
    # The run's numbers for the ranks of its world. In its reports, these are numbered from 0.
    world: range | None = None
    memory: wire.Memory = field(default_factory=wire.Memory)
    has_disconnected: bool = False  # a launcher closed its connection, and has not spoken since

    @property
    def first_rank(self) -> int:
        return self.world.start if self.world else 0

    @property
    def has_ended(self) -> bool:
        return self.ending is not None or self.condition == "gone"

    @property
    def was_ended_on_hang(self) -> bool:
        return self.ending is not None and self.ending.stopped_by == "on-hang"

    @property
    def was_released(self) -> bool:
        """Whether it ended as those of Ray's workers do that are no longer needed."""
        if not (self.facts.is_ray_worker and self.has_ended) or (self.ending and self.ending.error):
            return False
        word = self.testimony or wire.Testimony("gone")
        return word.signal in (None, "SIGTERM") and word.exit_code in (None, 0, 1)

    @property
    def condition(self) -> Literal["frozen", "suspended", "gone"] | None:
        """The witness's word, unless the process has spoken for itself since."""
        if self.testimony is None:
            return None
        outdated = self.reported_at.get("status", 0) > self.reported_at.get("testimony", 0)
        said = self.testimony.condition
        if outdated and said != "gone":
            return None
        return "suspended" if said == "stopped" else said  # see wire.SUSPENDED

    @property
    def fresh_s(self) -> float:
        """For how long its word says something about now."""
        return FRESH_S + min(self.status.interval_s, pacing.LONGEST_INTERVAL_S) - 1

    def is_fresh(self, report: str, now: float) -> bool:
        return now - self.received_at.get(report, -np.inf) <= self.fresh_s

    def excusing(self, unheard_s: float, now: float) -> Process:
        if self.has_ended:
            return self
        received_at = {kind: min(at + unheard_s, now) for kind, at in self.received_at.items()}
        return replace(self, heard_at=min(self.heard_at + unheard_s, now), received_at=received_at)


def paced_s_of(ranks: Sequence[Process], world_size: int) -> int:
    """How much later than usual a row may come, in a large job or to a busy server."""
    interval_s = max((rank.status.interval_s for rank in ranks), default=1)
    return min(interval_s, pacing.LONGEST_INTERVAL_S) - 1 + pacing.reading_s(world_size) - 1


@dataclass(frozen=True)
class Window:
    """Rows of a series, aligned: each column is lanes by ``x``, NaN where unknown.

    Any cell may be unknown, the newest above all, since lanes report at different moments.
    """

    lanes: Sequence[str]
    x: NDArray[np.float64]  # steps, or seconds on the server's clock
    columns: Mapping[ColumnName, NDArray[np.float64]]
    lows: Mapping[ColumnName, NDArray[np.float64]] = field(default_factory=dict)  # of buckets
    paced_s: int = 0  # see ``paced_s_of``

    def column(self, name: ColumnName) -> NDArray[np.float64]:
        found = self.columns.get(name)
        return np.full((len(self.lanes), len(self.x)), np.nan) if found is None else found

    def last(self, name: ColumnName, count: int) -> NDArray[np.float64]:
        """The end of a column. In a very large run it takes far less memory than the whole."""
        return self.column(name)[:, max(len(self.x) - count, 0) :]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {lane: row for row, lane in enumerate(self.lanes)}


@dataclass(frozen=True)
class Question:
    """A capture to ask some ranks for; see ``wire.Request``."""

    kind: wire.RequestKind
    ranks: list[int] | None  # None for all
    steps: int = 1
    before_step: int | None = None
    purpose: str | None = None  # what the server wants it for, if no person asked


@dataclass(frozen=True)
class Answers:
    question: Question
    attempt: int
    asked_at: float
    by_rank: Mapping[int, wire.Artifact]


@dataclass(frozen=True)
class Snapshot:
    world_size: int
    ranks: Sequence[Process]  # in order; one that never reported is absent
    launchers: Sequence[Process] = ()
    # By kind of series: the last 5 minutes, or the last 256 steps and more of short ones.
    windows: Mapping[SeriesKind, Window] = field(default_factory=dict)
    superseded: bool = False  # a later attempt has begun
    # The whole attempt as the means of at most 128 equal buckets; x is where each one starts.
    history: Mapping[SeriesKind, Window] = field(default_factory=dict)
    whole: Snapshot | None = None  # where this is only one of the attempt's worlds
    profiles: Callable[[], Sequence[Answers]] = tuple  # the latest that were asked for, first

    @property
    def first_rank(self) -> int:
        return self.ranks[0].first_rank if self.ranks else 0

    def worlds(self) -> list[Snapshot]:
        """One for each world, in order: ranks in different ones share no collective."""
        members: dict[range, list[Process]] = {}
        for process in self.ranks:
            members.setdefault(process.world or range(self.world_size), []).append(process)
        if len(members) < 2 and not (self.first_rank or self.whole):
            return [self]
        return [
            replace(self, world_size=len(world), ranks=own, whole=self)
            for world, own in members.items()
        ]

    @cached_property
    def successors(self) -> dict[int, list[Process]]:
        """By first rank, for each world that `--on-hang` ended: its role's ranks that came later.

        A role that restarts while another goes on stays in the same attempt.
        """
        ended = {rank.first_rank: rank for rank in self.ranks if rank.was_ended_on_hang}
        return {
            first_rank: [
                rank
                for rank in self.ranks
                if rank.first_rank > first_rank
                and rank.layout.role == old.layout.role
                and rank.started_at > min(old.heard_at, old.reported_at.get("ending", np.inf))
            ]
            for first_rank, old in ended.items()
        }

    @property
    def is_being_ended(self) -> bool:
        """Whether `--on-hang` has ended ranks, and no world that was started again lives."""
        later = [rank for ranks in self.successors.values() for rank in ranks]
        goes_on = any(not r.has_ended and r.first_rank not in self.successors for r in later)
        return not (goes_on or all(self.successors.values()))

    @property
    def unreplaced_ranks(self) -> list[Process]:
        return [rank for rank in self.ranks if not self.successors.get(rank.first_rank)]

    @cached_property
    def has_roles(self) -> bool:
        """Whether it has several parts, which may take turns."""
        if self.whole is not None:
            return self.whole.has_roles
        return len({(process.layout.role, process.first_rank) for process in self.ranks}) > 1

    def describe_places(self, processes: Sequence[Process]) -> str:
        """To follow a title that names them; with the rank that each has in its own world."""

        def layout(process: Process) -> wire.Layout:
            role = process.layout.role if self.has_roles else None
            if role and process.first_rank and len(process.world or ()) > 1:
                role += f" rank {process.rank - process.first_rank}"
            return wire.Layout(coordinates=process.layout.coordinates, role=role)

        roles = {process.layout.role for process in processes if self.has_roles}
        common = f" ({role})" if len(roles) == 1 and (role := roles.pop()) else ""
        return describe_places({p.rank: layout(p) for p in processes}) or common

    @cached_property
    def by_rank(self) -> dict[int, Process]:
        return {process.rank: process for process in self.ranks}

    @cached_property
    def places(self) -> dict[int, Place]:
        """By rank. Worlds of one role, like the trials of a search, are numbered: no replicas."""
        counts: Counter[str | None] = Counter()
        roles: dict[tuple[str | None, int], str | None] = {}
        for role, first in dict.fromkeys((p.layout.role, p.first_rank) for p in self.ranks):
            counts[role] += 1
            name = f"{role} {counts[role]}" if counts[role] > 1 else role
            roles[role, first] = name if self.has_roles else None
        return {
            p.rank: Place.of(p.layout)._replace(role=roles[p.layout.role, p.first_rank])
            for p in self.ranks
        }

    def excusing(self, unheard_s: float, now: float) -> Snapshot:
        """As if each live process had been heard that much later."""
        if not unheard_s:
            return self
        return replace(
            self,
            ranks=[rank.excusing(unheard_s, now) for rank in self.ranks],
            launchers=[launcher.excusing(unheard_s, now) for launcher in self.launchers],
        )

    @property
    def is_stalled(self) -> bool:
        """Whether a rank is frozen, dead, or still in the step in which its watchdog spoke up."""
        return any(
            rank.condition in ("frozen", "gone")
            or (rank.stall and rank.stall.step == rank.status.step)
            for rank in self.ranks
            if rank.ending is None
        )

    @property
    def is_catching_up(self) -> bool:
        """The windows then end in the past, and say nothing about now."""
        return any(rank.backlog_s > FRESH_S and not rank.has_ended for rank in self.ranks)

    @cached_property
    def gpus(self) -> dict[str, tuple[str, wire.Gpu]]:
        """By UUID: the host, and the latest report from whichever rank samples that GPU."""
        if self.whole is not None:
            return self.whole.gpus
        reporters = sorted(self.ranks, key=lambda process: process.reported_at.get("gpus", 0))
        return {gpu.uuid: (process.host, gpu) for process in reporters for gpu in process.gpus}

    @cached_property
    def _gpus_by_process(self) -> dict[tuple[str, int], list[wire.Gpu]]:
        found: dict[tuple[str, int], list[wire.Gpu]] = {}
        for host, gpu in self.gpus.values():
            for pid in gpu.process_mib or ():
                found.setdefault((host, pid), []).append(gpu)
        return found

    @cached_property
    def _gpus_by_any_uuid(self) -> dict[str, wire.Gpu]:
        return {
            _bare(uuid): gpu for _, gpu in self.gpus.values() for uuid in (gpu.uuid, *gpu.mig_uuids)
        }

    def gpu_named(self, uuid: str | None) -> wire.Gpu | None:
        """Takes torch's spelling of a UUID too, and that of a MIG slice."""
        known = self.gpus.get(uuid or "")
        return known[1] if known else self._gpus_by_any_uuid.get(_bare(uuid or ""))

    def gpus_of(self, process: Process) -> list[wire.Gpu]:
        """The GPUs a rank is on, its own first: by torch's word, then by the driver's list."""
        listed = self._gpus_by_process.get((process.host, process.pid), [])
        if len(listed) > 1:
            listed = sorted(listed, key=lambda g: -((g.process_mib or {}).get(process.pid) or 0))
        elif listed and process.facts.gpu_uuids == [listed[0].uuid]:
            return listed
        named = filter(None, map(self.gpu_named, process.facts.gpu_uuids))
        return list({gpu.uuid: gpu for gpu in (*named, *listed)}.values())

    @cached_property
    def gpus_by_rank(self) -> dict[int, list[wire.Gpu]]:
        return {process.rank: self.gpus_of(process) for process in self.ranks}

    @cached_property
    def ranks_by_gpu(self) -> dict[str, list[Process]]:
        """The run's GPUs by UUID, each with the ranks on it: first those whose own it is."""
        found: dict[str, list[Process]] = {}
        for part in (slice(1), slice(1, None)):
            for process in self.ranks:
                for gpu in self.gpus_by_rank[process.rank][part]:
                    found.setdefault(gpu.uuid, []).append(process)
        return found

    def suspect(self, process: Process, replica: int | None = None) -> Suspect:
        """Names a GPU only where the worker has one that is clearly its own."""
        uuids = process.facts.replica_gpu_uuids
        if replica is not None:
            gpu = self.gpu_named(uuids[replica]) if replica < len(uuids) else None
        else:
            gpus = self.gpus_of(process)
            gpu = gpus[0] if len(gpus) == 1 or (gpus and self.world_size > 1) else None
        return Suspect(process.rank, replica, process.host, gpu.index if gpu else None)


def _bare(uuid: str) -> str:
    return uuid.removeprefix("GPU-").removeprefix("MIG-")
