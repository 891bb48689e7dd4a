"""A GPU of the run that heat or its power supply holds back."""

from __future__ import annotations

from stallwatch._core.columns import Column
from stallwatch._core.findings import Finding
from stallwatch._core.wording import sentence
from stallwatch_server.diagnosis.lifecycle.cost import wasted_gpus
from stallwatch_server.diagnosis.rule import Hold, Rule, Verdict
from stallwatch_server.diagnosis.rules.speed.straggler.reasons import COOLING_ADVICE
from stallwatch_server.diagnosis.signals import gpu_use
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Snapshot

# Longer than it takes to find a straggler of short steps. One that is found later takes over.
SPAN_S, MIN_SHARE = 22, 0.8
_READINGS: tuple[Column, ...] = ("temperature_c", "sm_clock_mhz", "sm_clock_max_mhz", "power_w")


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    if (at_times := gpu_use.throttled(snapshot, SPAN_S, 0.2, now)) is None:
        return None
    if snapshot.ranks_by_gpu.keys().isdisjoint(at_times):
        return []
    mostly = gpu_use.throttled(snapshot, SPAN_S, MIN_SHARE, now) or {}
    if not (own := [uuid for uuid in mostly if uuid in snapshot.ranks_by_gpu]):
        return [Hold()]
    state = gpu_use.readings(snapshot, own[0], *_READINGS)
    clock, fastest = state.get("sm_clock_mhz"), state.get("sm_clock_max_mhz")
    lost = len(own) * max(1 - clock / fastest, 0) if clock and fastest else 0.0
    return [
        Finding(
            kind="hardware",
            cause="throttled",
            severity="warning",
            title=sentence(
                f"{gpu_use.name_gpus(snapshot, own)} {'is' if len(own) == 1 else 'are'} "
                f"throttled by {mostly[own[0]]}"
            ),
            advice=COOLING_ADVICE,
            evidence={**state, **wasted_gpus(lost, SPAN_S)},
            suspects=[gpu_use.gpu_suspect(snapshot, uuid) for uuid in own],
        )
    ]


RULE = Rule("throttled", judge, clear_s=120, while_training=True)
