"""Which ranks train one model together, and how they are arranged."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stallwatch._core.columns import column_of
from stallwatch._core.places import Axis, Place
from stallwatch_server.diagnosis.signals import robust
from stallwatch_server.diagnosis.signals.recent_steps import Indices, Steps, worker_of
from stallwatch_server.diagnosis.signals.robust import Floats
from stallwatch_server.snapshot import Process, Snapshot, Window


def own_work_ms(window: Window) -> Floats:
    """All ranks take equally long over a step; the slow one is the one that waits least."""
    work_ms = window.column("step_ms") - window.column("wait_ms")
    if "eval_ms" in window.columns:
        work_ms = work_ms - np.fmax(window.column("eval_ms"), 0.0)
    return work_ms


def rows_by_model(snapshot: Snapshot, window: Window) -> list[list[int]]:
    """Ranks of one role: a whole pipeline, or those that take one model through the same phases."""
    forward, backward = (
        np.count_nonzero(window.last(column_of(phase), 64) > 0, axis=1).astype(bool).tolist()
        for phase in ("forward", "backward")
    )
    models: dict[object, list[int]] = {}
    for row, lane in enumerate(window.lanes):
        if rank := worker_of(snapshot, lane)[0]:
            place = snapshot.places[rank.rank]
            work = (rank.facts.model_signature, forward[row], backward[row])
            models.setdefault((place.role, work if place.stage is None else None), []).append(row)
    return [rows for rows in models.values() if len(rows) > 1]


@dataclass(frozen=True)
class Model:
    """The ranks that train one model, and their steps. Indices count the lanes of ``steps``."""

    snapshot: Snapshot
    steps: Steps
    work_ms: Floats  # of the whole window

    @cached_property
    def ranks(self) -> list[Process]:
        found = (worker_of(self.snapshot, lane)[0] for lane in self.steps.lanes)
        return [rank for rank in found if rank]

    @cached_property
    def places(self) -> list[Place]:
        return [self.snapshot.places[rank.rank] for rank in self.ranks]

    @cached_property
    def stages(self) -> list[Indices]:
        """The ranks of a stage are peers. A model that is no pipeline has one stage."""
        return self._by("stage", np.arange(len(self.ranks)))

    @cached_property
    def pipelines(self) -> Indices | None:
        """Stages by the copies of the pipeline; None while some ranks are missing."""
        return self.groups_along("stage", np.arange(len(self.ranks)))

    @property
    def has_replicas(self) -> bool:
        shards = {(place.stage, place.context, place.tensor) for place in self.places}
        return len(shards) < len(self.places)

    def groups_along(self, axis: Axis, among: Indices) -> Indices | None:
        """A row for each index on the axis, and a column for each group that spans it.

        However a mesh is numbered, the n-th ranks of all indices differ in that index alone.
        """
        rows = self._by(axis, among)
        return np.array(rows) if len({len(row) for row in rows}) == 1 else None

    def _by(self, axis: Axis, among: Indices) -> list[Indices]:
        found: dict[int, list[int]] = {}
        for at in among.tolist():
            found.setdefault(getattr(self.places[at], axis) or 0, []).append(at)
        return [np.array(found[index], np.intp) for index in sorted(found)]

    def by_stage(self, values: Floats) -> Floats:
        """For a usual rank of each stage, which up to half of them being slow does not move."""
        return np.array([np.sort(values[at], axis=0)[(len(at) - 1) // 2] for at in self.stages])

    @cached_property
    def micro_batches(self) -> float:
        """Infinite if unknown, which leaves the bubbles out of every estimate."""
        counts = self.steps.last(8).column("micro_batches")
        counts = counts[counts > 0]
        return float(robust.median(counts)) if len(counts) else np.inf

    def pipeline_ms(self, stage_ms: Floats) -> Floats:
        """How long a step's work takes, with the stages on the first axis.

        The slowest stage sets the pace, and one micro-batch also passes through the others.
        """
        slowest = stage_ms.max(axis=0)
        if len(stage_ms) == 1:
            return np.asarray(slowest)
        return np.asarray(slowest + (stage_ms.sum(axis=0) - slowest) / self.micro_batches)
