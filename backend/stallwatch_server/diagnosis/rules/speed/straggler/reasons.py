"""Why the slowest worker is slow, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from stallwatch._core import wire
from stallwatch._core.findings import Cause, Suspect
from stallwatch._core.phases import COMPUTE, Phase
from stallwatch_server.diagnosis.signals import gpu_use, robust
from stallwatch_server.diagnosis.signals.peers import Comparison
from stallwatch_server.diagnosis.signals.recent_steps import whole_steps_s
from stallwatch_server.snapshot import Snapshot

_PARTS: tuple[Phase | Literal["gc"], ...] = (*COMPUTE, "data", "other", "gc")
_THROTTLED_FOR_S = 8
_LOW_CLOCK_SHARE = 0.9
COOLING_ADVICE = (
    "Check the GPU's cooling and power supply: `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER` "
    "shows why its clock is down. Until it is fixed, run without that GPU or node."
)


@dataclass(frozen=True)
class Reason:
    cause: Cause
    phase: Phase
    words: str  # the end of the title
    advice: str
    evidence: dict[str, Any] = field(default_factory=dict)


def reason_for(snapshot: Snapshot, look: Comparison, slowest: Suspect, now: float) -> Reason:
    extra_ms = {phase: float(look.excess_of(look.steps.total_ms(phase))[0]) for phase in _PARTS}
    noise_ms = look.excess_ms[look.slow[0]] / 20
    shown = {f"extra_{n}_ms": round(ms, 2) for n, ms in extra_ms.items() if abs(ms) >= noise_ms}
    phase = max(COMPUTE, key=lambda name: extra_ms[name])
    compute_ms = sum(extra_ms[name] for name in COMPUTE)
    if not look.steps.total_ms("forward").any():  # a wholly compiled step hides its forward pass
        compute_ms, extra_ms["other"] = compute_ms + extra_ms["other"], 0.0
    if extra_ms["gc"] >= look.excess_ms[look.slow[0]] / 2:
        advice = (
            "Find what makes so many Python objects on this rank, or call gc.freeze() after set-up "
            "and collect by hand at the same step on every rank."
        )
        return Reason("host", "other", " because of garbage collection", advice, shown)
    if extra_ms["data"] >= max(compute_ms, extra_ms["other"]):
        advice = (
            "Check this rank's shard, its disk or network mount, and the CPU cores that its loader "
            "workers get. More workers or a larger prefetch_factor can hide slow reads."
        )
        return Reason("data", "data", " because of slow data loading", advice, shown)
    if extra_ms["other"] > compute_ms:
        advice = (
            "Look for what only this rank does at every step, such as logging, metrics or a "
            "progress bar. Do it less often, or on another thread."
        )
        return Reason("host", "other", " in host code outside the model", advice, shown)
    if reason := reason_in_gpu(snapshot, slowest, phase, now):
        return replace(reason, evidence=shown | reason.evidence)
    if (larger := _larger_inputs(look, compute_ms)) is not None:
        advice = "Give every worker the same amount of work: even out batch sizes and lengths."
        evidence = {**shown, "input_size_ratio": round(larger, 2)}
        return Reason("compute", phase, " because of larger inputs", advice, evidence)
    advice = (
        "Move this rank or replica to another GPU or node. If the same GPU stays slow, check its "
        "clocks and its PCIe link. If the same rank stays slow, look for code or inputs that only "
        "it has."
    )
    return Reason("compute", phase, f", mostly in {phase}", advice, shown)


def reason_in_gpu(snapshot: Snapshot, worker: Suspect, phase: Phase, now: float) -> Reason | None:
    its_own = (
        g for host, g in snapshot.gpus.values() if (host, g.index) == (worker.host, worker.gpu)
    )
    if (gpu := next(its_own, None)) is None:
        return None
    state = gpu_use.readings(snapshot, gpu.uuid, "temperature_c", "sm_clock_mhz", "power_w")
    span_s = whole_steps_s(snapshot, _THROTTLED_FOR_S)
    why = (gpu_use.throttled(snapshot, span_s, 0.5, now) or {}).get(gpu.uuid)
    if why:
        words = f": GPU {gpu.index} is throttled by {why}"
        return Reason("throttled", phase, words, COOLING_ADVICE, state)
    if pids := gpu_use.strangers(snapshot, gpu):
        advice = (
            f"See whose process {pids[0]} is with `ps -fp {pids[0]}`, and move it or this job to "
            "a free GPU."
        )
        words = f": another process shares GPU {gpu.index}"
        return Reason("shared_gpu", phase, words, advice, {"other_pids": pids})
    if (usual_mhz := _clock_of_peers(snapshot, gpu, now)) is not None:
        words = f": GPU {gpu.index} runs at a lower clock"
        evidence = {**state, "peers_sm_clock_mhz": round(usual_mhz)}
        return Reason("throttled", phase, words, COOLING_ADVICE, evidence)
    return None


def _clock_of_peers(snapshot: Snapshot, gpu: wire.Gpu, now: float) -> float | None:
    """Only if this GPU's is well below it, as under a lower power limit."""
    window = snapshot.windows.get("gpu")
    recent = gpu_use.lately(window, "sm_clock_mhz", _THROTTLED_FOR_S, now)
    if window is None or recent is None:
        return None
    clocks = {
        uuid: mhz
        for uuid, mhz in zip(window.lanes, robust.known_mean(recent), strict=True)
        if uuid in snapshot.ranks_by_gpu and snapshot.gpus[uuid][1].name == gpu.name and mhz > 0
    }
    own = clocks.pop(gpu.uuid, None)
    if own is None or not clocks:
        return None
    usual = float(np.median(list(clocks.values())))
    return usual if own < _LOW_CLOCK_SHARE * usual else None


def _larger_inputs(look: Comparison, compute_ms: float) -> float | None:
    for name in ("input_elements", "batch_size"):
        sizes = robust.known_mean(look.steps.column(name))
        own, usual = float(sizes[look.slow[0]]), float(sizes[look.peers].mean())
        if usual > 0 and own / usual - 1 >= compute_ms / max(look.normal_ms, 1e-3) / 2:
            return own / usual
    return None
