"""The first cause of a failed attempt, and never the ranks that died of it."""

from __future__ import annotations

import re
from typing import Any

from stallwatch._errors import advice as words
from stallwatch._errors.lines import plain
from stallwatch._errors.memory import History
from stallwatch_server.diagnosis.rule import Rule, Verdict
from stallwatch_server.diagnosis.rules.crash_blame import (
    TOGETHER_S,
    Blame,
    blame,
    unexplained_failure,
)
from stallwatch_server.diagnosis.rules.crash_collective import with_culprits
from stallwatch_server.diagnosis.rules.crash_deaths import Death, rank_deaths, was_stopped
from stallwatch_server.diagnosis.rules.crash_memory import gpu_memory, host_memory
from stallwatch_server.diagnosis.run_state import final_state, is_over
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.diagnosis.wording import numbered, suspect
from stallwatch_server.finding import Diagnosis, Location, Suspect
from stallwatch_server.snapshot import Snapshot

_LAST_OUTPUT_LINES = 15
_LAST_OUTPUT_CHARS = 2000
_LAUNCHER_TALK = re.compile(r"^.*(?:closing signal|failed \(exitcode)", re.MULTILINE)


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    ended = [p for p in (*snapshot.ranks, *snapshot.launchers) if p.has_ended]
    if not ended:
        return []
    # A restart may be quicker than this rule, and must not hide why it was needed.
    last_word_at = max((rank.heard_at for rank in snapshot.ranks), default=0)
    if snapshot.superseded and now - last_word_at > TOGETHER_S:
        return []
    deaths = rank_deaths(snapshot)
    blamed = blame(snapshot, deaths, now)
    if blamed is None and is_over(snapshot, now, thresholds) and final_state(snapshot) == "failed":
        blamed = unexplained_failure(snapshot, deaths)
    if blamed is None:
        return []
    if was_stopped(snapshot):
        # What went wrong before the stop stands; what the stop brought about does not.
        stopped_at = max(process.heard_at for process in ended)
        return None if blamed.culprits and stopped_at - blamed.first.at > TOGETHER_S else []
    news_at = max((d.at for d in deaths if d.failure.kind.role == "victim"), default=0)
    since = min(max(news_at, blamed.first.at), blamed.first.at + blamed.wait_s / 2)
    if now - since < blamed.wait_s and not (snapshot.superseded and blamed.culprits):
        return None
    crash = _diagnosis(snapshot, blamed, deaths)
    return [with_culprits(crash, blamed.first.failure, snapshot, deaths, now)]


def _suspects(snapshot: Snapshot, blamed: Blame) -> list[Suspect]:
    failure = blamed.first.failure
    if named := failure.kind.ranks_named_in(failure.message):
        known = snapshot.by_rank
        return [suspect(snapshot, known[n]) if n in known else Suspect(n) for n in named]
    return [
        suspect(snapshot, death.process, death.failure.replica)
        if death.process and death.process.rank == death.failure.rank
        else Suspect(death.failure.rank, death.failure.replica, death.host)
        for death in blamed.culprits
        if death.failure.rank is not None or death.failure.replica is not None
    ]


def _who(snapshot: Snapshot, suspects: list[Suspect]) -> str | None:
    ranks = [s.rank for s in suspects if s.rank is not None]
    replicas = [s.replica for s in suspects if s.replica is not None]
    parts = [numbered("replica", replicas)] if replicas else []
    parts += [numbered("rank", ranks)] if ranks and snapshot.world_size != 1 else []
    return " of ".join(parts) or None


def _layout(snapshot: Snapshot, death: Death) -> words.Layout:
    if death.process is None:
        return "unknown"
    if len(death.process.facts.replica_devices) > 1:
        return "data_parallel"
    gpus = len(death.process.facts.gpu_uuids)
    return "one_gpu_each" if gpus == 1 or (not gpus and snapshot.world_size > 1) else "unknown"


def _diagnosis(snapshot: Snapshot, blamed: Blame, deaths: list[Death]) -> Diagnosis:
    failure, process = blamed.first.failure, blamed.first.process
    suspects = _suspects(snapshot, blamed)
    history, advice = History(), None
    facts: dict[str, Any] = {}
    if process and failure.kind.cause == "cuda_oom":
        history, facts = gpu_memory(snapshot, process)
    elif process and failure.kind.cause == "killed":
        advice, facts = host_memory(snapshot, process)
    if process and "status" in process.reported_at:
        facts["step"] = process.status.step + 1
    if not failure.type:
        facts["last_output"] = _last_output(snapshot, blamed.first.host)
    at_fault = {s.rank for s in suspects}
    victims = {d.failure.rank for d in deaths if d.failure.kind.role == "victim"} - at_fault
    facts["waiting_ranks"] = sorted(rank for rank in victims if rank is not None) or None
    return Diagnosis(
        kind="crash",
        cause=failure.kind.cause,
        severity="critical",
        title=words.title(failure, _who(snapshot, suspects)),
        advice=advice or words.advice(failure, _layout(snapshot, blamed.first), history),
        evidence=words.evidence(failure) | {k: v for k, v in facts.items() if v is not None},
        suspects=suspects,
        location=Location.of(failure.place),
    )


def _last_output(snapshot: Snapshot, host: str) -> str | None:
    tails = [p.ending.stderr_tail for p in snapshot.launchers if p.ending and p.host == host]
    own = _LAUNCHER_TALK.split(plain(next(filter(None, tails), "")))[0]
    lines = [line for line in own.splitlines() if not line.startswith("stallwatch: ")]
    return "\n".join(lines[-_LAST_OUTPUT_LINES:]).strip()[-_LAST_OUTPUT_CHARS:] or None


RULE = Rule("crash", judge)
