"""A GPU on which the job holds far more memory than on the others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stallwatch._core.findings import Finding
from stallwatch._core.wording import sentence
from stallwatch_server.diagnosis.rule import Hold, Rule, Verdict
from stallwatch_server.diagnosis.signals import gpu_use
from stallwatch_server.diagnosis.signals.recent_steps import has_trained, step_s, whole_steps_s
from stallwatch_server.diagnosis.signals.robust import Floats
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Snapshot

SPAN_S = 15
MIN_GAP_SHARE = 0.15  # of the GPU's memory: less would not buy a larger batch
_FULL_SHARE = 0.85
_CONTEXT_ONLY_MIB = 1024


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    window = snapshot.windows.get("gpu") if len(snapshot.ranks_by_gpu) > 1 else None
    span_s = whole_steps_s(snapshot, SPAN_S)
    recent = gpu_use.lately(window, "memory_used_mib", span_s, now)
    if window is None or recent is None or not has_trained(snapshot, span_s, now):
        return None
    lows = dict(zip(window.lanes, np.fmin.reduce(recent, axis=1).tolist(), strict=True))
    in_doubt, caches = False, _caches(snapshot, span_s)
    for uuids in gpu_use.alike_gpus(snapshot):
        held = {u: mib for u in uuids if (mib := _held_mib(snapshot, u)) > _CONTEXT_ONLY_MIB}
        if len(held) < 2:
            continue
        held = _without_spare_cache(held, caches)
        usual = sorted(held.values())[(len(held) - 1) // 2]
        heavy = {}
        for uuid, mib in held.items():
            total = snapshot.gpus[uuid][1].memory_total_mib or np.inf
            gap = max((thresholds.imbalance_ratio - 1) * usual, MIN_GAP_SHARE * total)
            in_doubt |= mib - usual >= 0.6 * gap
            if mib - usual >= gap and lows.get(uuid, 0) - usual >= gap:
                heavy[uuid] = mib
        if heavy:
            return [_diagnose(snapshot, heavy, usual)]
    return [Hold()] if in_doubt else []


class _Cache(NamedTuple):
    """What torch's allocator holds between steps and no tensor uses. The driver counts it too."""

    mib: float
    allocated_each_step_mib: float


def _caches(snapshot: Snapshot, span_s: int) -> dict[str, _Cache]:
    """By UUID."""
    window = snapshot.windows.get("allocator")
    if window is None or not len(window.x):
        return {}
    reserved, in_use, totals = (
        window.last(name, span_s)
        for name in ("reserved_mib", "allocated_mib", "allocated_mib_total")
    )
    cached = np.fmax.reduce(reserved, axis=1) - np.fmin.reduce(in_use, axis=1)
    times = np.where(np.isfinite(totals), window.x[-span_s:], np.nan)
    each_step = np.nan_to_num(_range(totals) / np.fmax(_range(times), 1)) * step_s(snapshot)
    return {
        uuid: _Cache(float(cached[row]), float(each_step[row]))
        for row, lane in enumerate(window.lanes)
        if np.isfinite(cached[row]) and (uuid := gpu_use.gpu_of_allocator(snapshot, lane))
    }


def _range(values: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1))


def _without_spare_cache(held: dict[str, float], caches: dict[str, _Cache]) -> dict[str, float]:
    """A step's activations come from the cache, so a usual one counts as in use.

    A larger one is left over from some earlier moment, unless that GPU's steps allocate more.
    """
    if not held.keys() <= caches.keys():
        return held
    usual = _Cache(*np.sort([caches[uuid] for uuid in held], axis=0)[(len(held) - 1) // 2])

    def spare_mib(cache: _Cache) -> float:
        needed_mib = usual.mib + max(
            cache.allocated_each_step_mib - usual.allocated_each_step_mib, 0
        )
        return max(cache.mib - needed_mib, 0.0)

    return {uuid: max(float(mib - spare_mib(caches[uuid])), 1.0) for uuid, mib in held.items()}


def _held_mib(snapshot: Snapshot, uuid: str) -> float:
    held, ranks = snapshot.gpus[uuid][1].process_mib or {}, snapshot.ranks_by_gpu[uuid]
    # In a container no pid matches; but if none is left over, all of them are the run's.
    pids = list(held) if len(held) <= len(ranks) else [rank.pid for rank in ranks]
    return sum(held.get(pid) or 0.0 for pid in pids)


def _diagnose(snapshot: Snapshot, heavy: dict[str, float], usual_mib: float) -> Finding:
    uuid = max(heavy, key=lambda name: heavy[name])
    total_mib, rank = snapshot.gpus[uuid][1].memory_total_mib or 0, snapshot.ranks_by_gpu[uuid][0]
    by_design = False
    if rank.facts.replica_devices:
        advice = (
            "DataParallel gathers every replica's output on its first GPU. Compute the loss inside "
            "forward and return only that, or use DistributedDataParallel."
        )
    elif gpu_use.is_split_by_hand(snapshot, uuid):
        advice = "Move layers from this GPU to the others."
        by_design = heavy[uuid] < _FULL_SHARE * total_mib
    else:
        advice = (
            "Look for what only this rank keeps on its GPU, such as gathered outputs, an averaged "
            "copy of the model or a loaded checkpoint, and move it to the CPU."
        )
    return Finding(
        kind="imbalance",
        cause="memory",
        severity="info" if by_design else "warning",
        title=sentence(
            f"{gpu_use.name_gpus(snapshot, heavy)} {'holds' if len(heavy) == 1 else 'hold'} "
            f"{heavy[uuid] / usual_mib:.1f} times as much memory as the job's other GPUs"
        ),
        advice=advice,
        evidence={
            "held_mib": round(heavy[uuid]),
            "held_by_others_mib": round(usual_mib),
            "total_mib": round(total_mib),
        },
        suspects=[gpu_use.gpu_suspect(snapshot, name) for name in heavy],
    )


RULE = Rule("uneven_memory", judge, clear_s=60, while_training=True)
