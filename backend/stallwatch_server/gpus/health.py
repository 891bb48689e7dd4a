"""Whether a GPU's history calls for somebody, and what they should do. Pure functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stallwatch._core.xids import HARDWARE_XIDS, NVLINK_5_XIDS, PROGRAM_XIDS, SURVIVABLE_XIDS
from stallwatch_server.gpu_faults import Fault
from stallwatch_server.store.records.gpu_history import Alarm

LOST = "Lost"
SAME_EVENT_S = 5.0  # every run on a host reports its faults
DOUBTED_RUNS = 2  # one slow run may be the job's fault

Weight = Literal["critical", "warning", "neutral"]
_WEIGHTS: tuple[Weight, ...] = ("critical", "warning", "neutral")

_LOST = (
    "Drain the host and reboot it. If the GPU is lost again, check its power supply and its slot."
)
_MEMORY = (
    "Take it out of use and reset it. Replace it if `nvidia-smi -q -d ECC,ROW_REMAPPER` shows a "
    "failed remapping, or if errors come back."
)
_LINK = "Check its links with `nvidia-smi nvlink -e`. If errors go on, reset it or reboot the host."
_RESET = (
    "Reset it or reboot the host. If it happens again, send the vendor the output of "
    "`nvidia-bug-report.sh`."
)
_SLOW = (
    "Check its cooling and power with `nvidia-smi -q -d PERFORMANCE`, and test it with "
    "`dcgmi diag -r 3`."
)
_XID_ADVICE = {
    79: _LOST,
    63: "Reset it when it is idle, so that the remapping takes effect.",
    92: "Test its memory with `dcgmi diag -r 3` when it is idle.",
    **dict.fromkeys((48, 64, 94, 95, 140), _MEMORY),
    **dict.fromkeys((74, *NVLINK_5_XIDS), _LINK),
}


@dataclass(frozen=True)
class Event:
    label: str
    detail: str
    weight: Weight  # a neutral one says nothing against the GPU
    advice: str | None
    at: float
    run_keys: frozenset[int]  # of those that used the GPU then


@dataclass(frozen=True)
class Concern:
    weight: Weight
    labels: list[str]
    advice: str
    latest_at: float


def events_of(faults: Sequence[Fault]) -> list[Event]:
    """Takes one GPU's faults oldest first, and gives the newest first."""
    groups: list[list[Fault]] = []
    latest: dict[str, list[Fault]] = {}
    for fault in _without_old_counts(faults):
        group = latest.get(label := _meaning(fault)[0], [])
        is_echo = group and fault.at - group[0].at <= SAME_EVENT_S
        if is_echo and all(fault.reporter != other.reporter for other in group):
            group.append(fault)
        else:
            latest[label] = [fault]
            groups.append(latest[label])
    return [
        Event(*_meaning(group[0]), group[0].at, frozenset(f.run_key for f in group if f.run_key))
        for group in reversed(groups)
    ]


def _without_old_counts(faults: Sequence[Fault]) -> Iterator[Fault]:
    """A lower count of memory errors follows a reset, so what is left of it is new as well."""
    count, counted_at = 0, 0.0
    for fault in faults:
        if fault.kind == "ecc_count" or (fault.kind == "ecc" and fault.number):
            if fault.number != count:
                count, counted_at = fault.number, fault.at
            if not count or fault.at - counted_at > SAME_EVENT_S:
                continue
        yield fault


def _meaning(fault: Fault) -> tuple[str, str, Weight, str | None]:
    """Its label, detail, weight and advice."""
    if fault.kind == "lost":
        return LOST, "it stopped answering the driver", "critical", _LOST
    if fault.kind == "xid":
        return f"Xid {fault.number}", *_xid(fault.number)
    return "ECC", _errors(fault), "critical", _MEMORY


def _errors(fault: Fault) -> str:
    if not fault.number:
        return "an uncorrectable memory error"
    if fault.kind == "ecc":
        return f"its count of uncorrectable memory errors rose to {fault.number:,}"
    errors = "error" if fault.number == 1 else "errors"
    return f"{fault.number:,} uncorrectable memory {errors}, already counted when a job began"


def _xid(xid: int) -> tuple[str, Weight, str | None]:
    if xid in HARDWARE_XIDS:
        weight: Weight = "warning" if xid in SURVIVABLE_XIDS else "critical"
        return HARDWARE_XIDS[xid], weight, _XID_ADVICE.get(xid, _RESET)
    if xid in PROGRAM_XIDS:
        return "usually a program's fault, and not the GPU's", "neutral", None
    return "not known to point to the GPU; see NVIDIA's catalog of Xids", "neutral", None


def concern_of(events: Sequence[Event], alarms: Sequence[Alarm], since: float) -> Concern | None:
    """What speaks against a GPU after ``since``, the worst first."""
    reasons = [
        (event.weight, event.label, event.advice, event.at)
        for event in sorted(events, key=lambda event: event.advice != _LOST)
        if event.advice and event.at > since
    ]
    doubts = [alarm for alarm in alarms if alarm.is_doubt and alarm.opened_at > since]
    if (runs := len({alarm.run_id for alarm in doubts})) >= DOUBTED_RUNS:
        at = max(alarm.opened_at for alarm in doubts)
        reasons.append(("warning", f"Slow or faulty in {runs} runs", _SLOW, at))
    if not reasons:
        return None
    weights, labels, advice, times = zip(
        *sorted(reasons, key=lambda reason: _WEIGHTS.index(reason[0])), strict=True
    )
    return Concern(weights[0], list(dict.fromkeys(labels)), advice[0], max(times))
