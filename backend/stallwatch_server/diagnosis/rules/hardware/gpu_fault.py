"""A GPU of the run that is lost, reports a hardware Xid, or has an uncorrectable memory error."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stallwatch._core import wire
from stallwatch._core.findings import Cause, Finding, Suspect
from stallwatch._core.lanes import GpuProcessLane
from stallwatch._core.wording import sentence
from stallwatch._core.xids import HARDWARE_XIDS, SURVIVABLE_XIDS
from stallwatch_server.diagnosis.rule import Rule, Verdict
from stallwatch_server.diagnosis.signals import gpu_use
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Snapshot

_ADVICE = {
    "gpu_lost": "Restart from the last checkpoint on another node. This node needs a reboot. "
    "`dmesg | grep -i xid` shows what happened; if it happens again, check the card's power "
    "supply and slot.",
    "ecc": "Values computed after the error may be wrong. Restart from an earlier checkpoint on "
    "another GPU, and give this one's `nvidia-smi -q -d ECC,ROW_REMAPPER` to whoever runs the "
    "node.",
    "xid": "Save a checkpoint if the job still runs, move it to another node, and give the output "
    "of `dmesg | grep -i xid` to whoever runs this one.",
}


@dataclass(frozen=True)
class _Fault:
    uuid: str
    cause: Cause
    words: str
    evidence: dict[str, Any]
    survivable: bool = False


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    errors = _new_memory_errors(snapshot) if snapshot.gpus else {}
    by_host: dict[str, list[tuple[_Fault, Suspect]]] = {}
    for host, gpu in snapshot.gpus.values():
        fault = _fault(gpu, errors.get(gpu.uuid, 0))
        if fault and (who := _user_of(snapshot, host, gpu)):
            by_host.setdefault(host, []).append((fault, who))
    verdict = []
    for host, faults in by_host.items():
        worst = min(
            (fault for fault, _ in faults),
            key=lambda fault: (list(_ADVICE).index(fault.cause), fault.survivable),
        )
        alike = [fault.uuid for fault, _ in faults if fault.words == worst.words]
        verdict.append(
            Finding(
                kind="hardware",
                cause=worst.cause,
                severity="warning" if worst.survivable else "critical",
                title=sentence(f"{gpu_use.name_gpus(snapshot, alike)} {worst.words}"),
                advice=_ADVICE[worst.cause],
                evidence={"gpu_uuid": worst.uuid, **worst.evidence},
                suspects=[who for _, who in faults],
                incident=host,
            )
        )
    return verdict


def _fault(gpu: wire.Gpu, memory_errors: int) -> _Fault | None:
    if not (gpu.lost or gpu.xids or memory_errors):
        return None
    xids = [xid for xid in HARDWARE_XIDS if xid in gpu.xids]
    evidence: dict[str, Any] = {"xids": xids} if xids else {}
    if gpu.lost:
        return _Fault(gpu.uuid, "gpu_lost", "stopped answering the driver", evidence)
    if memory_errors:
        evidence["uncorrectable_errors"] = memory_errors
        return _Fault(gpu.uuid, "ecc", "had an uncorrectable memory error", evidence)
    if xids:
        words = f"reported Xid {xids[0]}: {HARDWARE_XIDS[xids[0]]}"
        return _Fault(gpu.uuid, "xid", words, evidence, xids[0] in SURVIVABLE_XIDS)
    return None


def _new_memory_errors(snapshot: Snapshot) -> dict[str, int]:
    """The counter runs from when the driver was loaded, so only a rise is this run's."""
    window = snapshot.windows.get("gpu")
    if window is None or "ecc_uncorrected_total" not in window.columns or not len(window.x):
        return {}
    totals = window.column("ecc_uncorrected_total")
    rises = np.fmax.reduce(totals, axis=1) - np.fmin.reduce(totals, axis=1)
    return {window.lanes[row]: int(rises[row]) for row in np.flatnonzero(rises > 0).tolist()}


def _user_of(snapshot: Snapshot, host: str, gpu: wire.Gpu) -> Suspect | None:
    """None for somebody else's GPU. A lost one lists no process, so the past counts too."""
    if gpu.uuid in snapshot.ranks_by_gpu:
        return gpu_use.gpu_suspect(snapshot, gpu.uuid)
    window, nobody = snapshot.windows.get("gpu_process"), Suspect(host=host, gpu=gpu.index)
    lanes = filter(None, map(GpuProcessLane.parse, window.lanes if window else ()))
    pids = {lane.pid for lane in lanes if lane.uuid == gpu.uuid}
    neighbours = [rank for rank in snapshot.ranks if rank.host == host]
    ranks = [rank.rank for rank in neighbours if rank.pid in pids]
    if pids:
        return replace(nobody, rank=ranks[0]) if len(ranks) == 1 else nobody
    asked = (name for rank in neighbours for name in rank.facts.asked_gpu_uuids or ())
    return nobody if gpu in map(snapshot.gpu_named, asked) else None


# Broken hardware does not mend while the job runs.
RULE = Rule("gpu_fault", judge, clear_s=math.inf, is_prompt=True)
