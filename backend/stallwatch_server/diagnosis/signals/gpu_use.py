"""What the run does with its GPUs, and who else is on them."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from stallwatch._core import wire
from stallwatch._core.columns import Column, SeriesKind
from stallwatch._core.findings import Suspect
from stallwatch._core.lanes import GpuProcessLane
from stallwatch._core.wording import listed, numbered
from stallwatch_server.diagnosis.signals.recent_steps import STALE_S, worker_of
from stallwatch_server.diagnosis.signals.robust import Floats
from stallwatch_server.snapshot import Snapshot, Window

# NVML's reasons for a lowered clock. The power cap, 0x4, is how a busy GPU normally runs.
THROTTLES = {0x60: "heat", 0x80: "the power brake", 0x8: "a hardware slowdown"}
CONTEXT_MIB = 100  # no CUDA context is smaller
_MAX_HOSTS = 3


def lately(
    window: Window | None, name: Column, seconds: int, now: float, every_s: float = 0.0
) -> Floats | None:
    """A column's last seconds, if the series is that old and still goes on.

    They end where all lanes have reported. ``every_s`` is for a series that has a reading only
    once a step.
    """
    if window is None or len(window.x) - window.paced_s < seconds:
        return None
    is_stale = now - window.x[-1] > STALE_S + window.paced_s + every_s
    return None if is_stale else window.last(name, seconds + window.paced_s)[:, :seconds]


def throttled(snapshot: Snapshot, seconds: int, share: float, now: float) -> dict[str, str] | None:
    """By UUID, why a GPU was held back for that share of the time, be it the run's or not."""
    window = snapshot.windows.get("gpu")
    if window is None or (reasons := lately(window, "throttle_reasons", seconds, now)) is None:
        return None
    known = np.isfinite(reasons)
    bits = np.where(known, reasons, 0).astype(np.int64)
    needed = share * np.maximum(known.sum(axis=1), seconds / 2)
    rows = np.flatnonzero(((bits & sum(THROTTLES)) > 0).sum(axis=1) >= needed)
    return {
        window.lanes[row]: next(why for mask, why in THROTTLES.items() if (bits[row] & mask).any())
        for row in rows.tolist()
    }


def latest_reading(snapshot: Snapshot, kind: SeriesKind, lane: str, name: Column) -> float | None:
    window = snapshot.windows.get(kind)
    if window is None or lane not in window.row_of or name not in window.columns:
        return None
    if len(window.x) and math.isfinite(last := window.columns[name].item(window.row_of[lane], -1)):
        return last
    values = window.column(name)[window.row_of[lane]]
    return next((float(value) for value in values[::-1] if math.isfinite(value)), None)


def readings(snapshot: Snapshot, uuid: str, *names: Column) -> dict[str, float]:
    found = {name: latest_reading(snapshot, "gpu", uuid, name) for name in names}
    return {name: round(value, 1) for name, value in found.items() if value is not None}


def strangers(snapshot: Snapshot, gpu: wire.Gpu) -> list[int]:
    """Other people's pids on one of the run's GPUs.

    In a container the driver lists the host's pids, so none counts until one of ours is matched.
    """
    ours = {rank.pid for rank in snapshot.ranks_by_gpu.get(gpu.uuid, ())}
    held = gpu.process_mib or {}
    others = [pid for pid, mib in held.items() if pid not in ours and (mib or 0) >= CONTEXT_MIB]
    if not others or ours.isdisjoint(held) or gpu.mig_uuids:
        return []
    children = snapshot.windows.get("gpu_process")
    return [
        pid
        for pid in others
        if not children or str(GpuProcessLane(gpu.uuid, pid)) not in children.row_of
    ]


def alike_gpus(snapshot: Snapshot) -> list[list[str]]:
    """The run's GPUs, grouped by what runs on them: roles and stages differ by design."""
    groups: dict[object, list[str]] = {}
    for uuid, ranks in snapshot.ranks_by_gpu.items():
        place = snapshot.places[ranks[0].rank]
        groups.setdefault((place.role, place.stage, ranks[0].facts.model_signature), []).append(
            uuid
        )
    return [uuids for uuids in groups.values() if len(uuids) > 1]


def is_split_by_hand(snapshot: Snapshot, uuid: str) -> bool:
    rank = snapshot.ranks_by_gpu[uuid][0]
    return len(snapshot.gpus_by_rank[rank.rank]) > 1 and not rank.facts.replica_devices


def gpu_of_allocator(snapshot: Snapshot, lane: str) -> str | None:
    """The UUID behind a lane of ``allocator``, which has only CUDA's own number for the device."""
    rank, ordinal = worker_of(snapshot, lane)
    if rank is None or ordinal is None:
        return None
    gpus = snapshot.gpus_by_rank[rank.rank]
    if len(rank.facts.gpu_uuids) < 2:
        return gpus[0].uuid if gpus else None
    names = dict(enumerate(rank.facts.asked_gpu_uuids or ()))
    names |= {
        device: name
        for device, name in zip(
            rank.facts.replica_devices, rank.facts.replica_gpu_uuids, strict=False
        )
        if name
    }
    if gpu := snapshot.gpu_named(names.get(ordinal)):
        return gpu.uuid
    # With every GPU visible, the numbers nearly always agree.
    return next((gpu.uuid for gpu in gpus if gpu.index == ordinal), None)


def gpu_suspect(snapshot: Snapshot, uuid: str) -> Suspect:
    """With the worker on it, where there is just one."""
    host, gpu = snapshot.gpus[uuid]
    ranks = snapshot.ranks_by_gpu.get(uuid, [])
    if len(ranks) != 1:
        return Suspect(host=host, gpu=gpu.index)
    named = [snapshot.gpu_named(name) for name in ranks[0].facts.replica_gpu_uuids]
    return Suspect(ranks[0].rank, named.index(gpu) if gpu in named else None, host, gpu.index)


def name_gpus(snapshot: Snapshot, uuids: Iterable[str]) -> str:
    """As in "GPUs 1-3", or on several hosts "GPU 0 on node1 and GPU 2 on node4"."""
    by_host: dict[str, list[int]] = {}
    for host, gpu in (snapshot.gpus[uuid] for uuid in uuids):
        by_host.setdefault(host, []).append(gpu.index)
    if len({rank.host for rank in snapshot.ranks}) == 1:
        return numbered("GPU", (index for indices in by_host.values() for index in indices))
    parts = [f"{numbered('GPU', indices)} on {host}" for host, indices in by_host.items()]
    if len(parts) > _MAX_HOSTS + 1:
        parts[_MAX_HOSTS:] = [f"GPUs on {len(parts) - _MAX_HOSTS} more hosts"]
    return listed(parts)
