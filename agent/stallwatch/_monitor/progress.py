"""How far training has got, and how fast it moves. Read once a second, on the agent's thread."""

from __future__ import annotations

from collections import deque

from stallwatch._core.wire import Progress
from stallwatch._guard import guarded
from stallwatch._probes.passes import Pass, passes
from stallwatch._probes.plans import Schedule, plans
from stallwatch._probes.timeline import timeline
from stallwatch._probes.usual_times import Stoppages

MIN_PACE_S, MAX_PACE_S = 3.0, 3600.0
SCHEDULES_AGREE_WITHIN = 0.02
MAX_STEPS_A_COUNT = 64  # a trainer may make several updates for one batch


class Pace:
    """Over the later half of the time so far: that leaves out warm-up, and takes in evaluation."""

    def __init__(self, stoppages: Stoppages) -> None:
        self._stoppages = stoppages
        self._source: str | None = None
        self._share = 0.0  # not the count: a trainer with two limits may change its unit
        self._began_at = 0.0
        self._advances: deque[tuple[float, float]] = deque()

    def per_s(self, progress: Progress, now: float) -> float | None:
        share, advances = _share_of(progress), self._advances
        if progress.source != self._source or share < self._share:
            advances.clear()
        elif share > self._share:
            self._began_at = self._began_at if advances else now
            advances.append((now, share))
            span_s = min(max(self._running_s(self._began_at, now) / 2, MIN_PACE_S), MAX_PACE_S)
            while len(advances) > 2 and self._running_s(advances[1][0], now) >= span_s:
                advances.popleft()
        self._source, self._share = progress.source, share
        if (
            not advances
            or (span_s := self._running_s(advances[0][0], advances[-1][0])) < MIN_PACE_S
        ):
            return None
        return (progress.total or 0) * (advances[-1][1] - advances[0][1]) / span_s

    def _running_s(self, first: float, last: float) -> float:
        return last - first - self._stoppages.within_s(first, last)


def _share_of(progress: Progress) -> float:
    return progress.done / progress.total if progress.total else 0.0


class _Trainer:
    """It counts until steps go on without it: after its end, or after an error that was caught."""

    def __init__(self) -> None:
        self._share = 0.0
        self._moved_at_step = 0

    def read(self, step: int) -> Progress | None:
        if plans.read_trainer is None or plans.trainer_ended_at_step not in (None, step):
            return None
        progress = plans.read_trainer()
        if progress is None or not progress.total or progress.unit == "epochs":
            return progress
        if _share_of(progress) != self._share:
            self._share, self._moved_at_step = _share_of(progress), step
        return progress if step - self._moved_at_step <= MAX_STEPS_A_COUNT else None


class _Schedules:
    """A schedule counts once it is seen to move: a job may build one that it never steps."""

    def __init__(self) -> None:
        self._done: dict[Schedule, int] = {}
        self._moving: list[Schedule] = []
        self._moved_at_step = 0

    def read(self, step: int) -> Progress | None:
        found = {one: progress for one in plans.schedules if (progress := one.read())}
        if moved := [one for one, p in found.items() if p.done > self._done.get(one, p.done)]:
            self._moving, self._moved_at_step = moved, step
        self._done = {one: progress.done for one, progress in found.items()}
        moving = [found[one] for one in self._moving if one in found]
        shares = list(map(_share_of, moving))
        if not moving or max(shares) - min(shares) > SCHEDULES_AGREE_WITHIN:
            return None
        is_outlived = shares[0] == 1 and step > self._moved_at_step + 1
        return None if is_outlived else moving[0]


class _Loaders:
    """The training loader is the one that goes on giving a batch for every step."""

    def __init__(self) -> None:
        self._feeding: dict[Pass, int] = {}  # the batches drawn, at the last look
        self._chosen: Pass | None = None
        self._progress: Progress | None = None
        self._seen_at_step = 0

    def read(self, step: int) -> Progress | None:
        before, latest = self._feeding, passes.latest.values()
        self._feeding = {
            one: drawn
            for one in latest
            if (drawn := one.batches_drawn()) and 0 < step - one.steps_before <= drawn
        }
        loader = self._chosen and self._chosen.loader()
        own = next((one for one in latest if loader is not None and one.loader() is loader), None)
        if own not in self._feeding:
            moved = [one for one, drawn in self._feeding.items() if drawn > before.get(one, drawn)]
            own = moved[0] if len(moved) == 1 else None
        if own is not None:
            self._chosen, self._seen_at_step = own, step
            self._progress = _of_epoch(own, self._feeding[own])
        elif step > self._seen_at_step:  # else it rests, as during an evaluation
            self._progress = self._after_pass(step)
        return self._progress

    def _after_pass(self, step: int) -> Progress | None:
        """The iterator is gone before its last batches are seen, but they were counted."""
        if (last := self._chosen) is None or last.length is None:
            return None
        is_whole = timeline.batches - last.batches_before >= last.length >= step - last.steps_before
        return _of_epoch(last, last.length) if is_whole else None


def _of_epoch(one: Pass, drawn: int) -> Progress | None:
    if not one.length or drawn > one.length or one.follows_short_pass:
        return None
    # Scripts number their epochs from 0 or from 1.
    is_resumed = passes.has_loaded_optimizer or one.sampler_epoch > (one.epoch or 0)
    return Progress("loader", drawn, one.length, "batches", epoch=one.epoch, is_resumed=is_resumed)


class ProgressReader:
    def __init__(self, stoppages: Stoppages) -> None:
        self._trainer, self._schedules, self._loaders = _Trainer(), _Schedules(), _Loaders()
        self._pace = Pace(stoppages)

    @guarded
    def read(self, now: float) -> Progress | None:
        # Until the first step, a checkpoint may still move every count.
        if not (step := timeline.step):
            return None
        if progress := self._trainer.read(step):
            if plans.trainer_ended_at_step is not None:  # perhaps early: no time is left
                return progress
        else:
            progress, in_epoch = self._schedules.read(step), self._loaders.read(step)
            if progress is not None and in_epoch is not None:
                progress.epoch, progress.is_resumed = in_epoch.epoch, in_epoch.is_resumed
            progress = progress or in_epoch
        if progress is not None:
            progress.per_s = self._pace.per_s(progress, now)
        return progress
