"""A log's errors as findings, with the fields that the server's have."""

from __future__ import annotations

from typing import Any

from stallwatch._errors.advice import Layout, advice, evidence, title
from stallwatch._errors.log import Incident, Log

_SEVERITIES = {"warning": "warning", "stop": "info"}
_MAX_LISTED = 8


def findings_in(log: Log) -> list[dict[str, Any]]:
    errors, consequences = log.conclusions()
    findings = [_finding(number, incident) for number, incident in enumerate(errors, 1)]
    at_fault = {rank for incident in errors for rank, _ in _suspects(incident)}
    bystanders = sorted({rank for later in consequences for rank in later.ranks} - at_fault)
    if findings and bystanders:
        findings[0]["evidence"] |= {
            "waiting_ranks": bystanders,
            "bystanders": f"The errors of {_counted('rank', bystanders)} only followed from this.",
        }
    return findings


def _suspects(incident: Incident) -> list[tuple[int | None, int | None]]:
    failure = incident.failure
    if named := failure.kind.ranks_named_in(failure.message):
        return [(rank, None) for rank in named]
    if failure.kind.role != "cause" or failure.may_be_victim:
        return []
    with_replica = {rank for rank, replica in incident.workers if replica is not None}
    known = [w for w in incident.workers if w[1] is not None or w[0] not in {None, *with_replica}]
    return sorted(known, key=lambda worker: (worker[0] or 0, worker[1] or 0))


def _counted(noun: str, numbers: list[int]) -> str:
    words = [str(number) for number in numbers[:_MAX_LISTED]]
    words += [f"{len(numbers) - _MAX_LISTED} more"] if len(numbers) > _MAX_LISTED else []
    if len(words) == 1:
        return f"{noun} {words[0]}"
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


def _finding(number: int, incident: Incident) -> dict[str, Any]:
    failure, suspects = incident.failure, _suspects(incident)
    ranks = sorted({rank for rank, _ in suspects if rank is not None})
    replicas = sorted({replica for _, replica in suspects if replica is not None})
    groups = (("replica", replicas), ("rank", ranks))
    who = " of ".join(_counted(noun, numbers) for noun, numbers in groups if numbers)
    layout: Layout = "one_gpu_each" if ranks else "unknown"
    facts = evidence(failure)
    if incident.details:
        facts["other_messages"] = [line[:300] for line in incident.details]
    if failure.kind.role in ("victim", "either") and incident.ranks:
        facts["waiting_ranks"] = [rank for rank in incident.ranks if rank not in ranks]
    place = failure.place
    return {
        "id": str(number),
        "kind": "config" if failure.kind.role == "warning" else "crash",
        "cause": failure.kind.cause,
        "severity": _SEVERITIES.get(failure.kind.role, "critical"),
        "state": "open",
        "title": title(failure, who or None),
        "advice": advice(failure, layout),
        "evidence": facts,
        "suspects": [
            {"rank": rank, "replica": replica, "host": None, "gpu": None}
            for rank, replica in suspects
        ],
        "location": place
        and {name: getattr(place, name) for name in ("file", "line", "function", "source")},
        "opened_at": None,
        "resolved_at": None,
        "acknowledged_at": None,
        "muted": False,
    }
