"""Which findings explain which others, so that one incident makes one finding."""

from __future__ import annotations

from stallwatch._core.findings import Cause, Finding, Kind

_Pattern = tuple[Kind, Cause | None]  # None for any cause

_SLOWDOWN: _Pattern = ("slowdown", None)
_THROTTLED: _Pattern = ("hardware", "throttled")
_UNEVEN_MEMORY: _Pattern = ("imbalance", "memory")
_UNEVEN_USE: _Pattern = ("imbalance", "utilization")
_SYMPTOMS: dict[_Pattern, list[_Pattern]] = {
    ("straggler", None): [_SLOWDOWN, ("bottleneck", None), _UNEVEN_USE],
    ("straggler", "throttled"): [_THROTTLED],
    ("straggler", "compute"): [_THROTTLED],  # the driver's word may come after the slow steps
    _SLOWDOWN: [("bottleneck", None)],
    ("hardware", "gpu_lost"): [("imbalance", None), _SLOWDOWN, ("straggler", None), _THROTTLED],
    _THROTTLED: [_SLOWDOWN, _UNEVEN_USE],
    ("imbalance", "idle_replica"): [("imbalance", "idle_gpu"), _UNEVEN_MEMORY, _UNEVEN_USE],
    ("imbalance", "stray_context"): [_UNEVEN_MEMORY],
    ("config", "duplicate_gpu"): [("imbalance", "idle_gpu"), _UNEVEN_MEMORY, _UNEVEN_USE],
    ("memory", "leak"): [("memory", "near_limit"), _UNEVEN_MEMORY],
    ("memory", "near_limit"): [_SLOWDOWN],
}


def inhibits(cause: Finding, symptom: Finding) -> bool:
    brought = {name for key in _patterns(cause) for name in _SYMPTOMS.get(key, ())}
    if brought.isdisjoint(_patterns(symptom)):
        return False
    if cause.severity == "info" and symptom.severity != "info":
        return False
    if symptom.kind == "hardware":
        return _gpus(symptom) <= _gpus(cause)
    # A small cause does not explain a large loss.
    explained, lost = cause.evidence.get("cost_share"), symptom.evidence.get("cost_share")
    return explained is None or lost is None or bool(explained >= lost / 4)


def names_the_same(cause: Finding, symptom: Finding) -> bool:
    """Whether those who heard of the symptom know already where to look."""
    is_throttling = (cause.kind, symptom.kind) == ("straggler", "hardware")
    return is_throttling and _gpus(symptom) == _gpus(cause)


def _patterns(finding: Finding) -> list[_Pattern]:
    return [(finding.kind, None), (finding.kind, finding.cause)]


def _gpus(finding: Finding) -> set[tuple[str | None, int | None]]:
    return {(suspect.host, suspect.gpu) for suspect in finding.suspects}
