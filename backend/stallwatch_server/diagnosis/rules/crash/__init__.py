"""The first cause of a failed attempt, and never the ranks that died of it."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from stallwatch._core.crashes import crash_finding
from stallwatch._core.errors.advice import GpuSetup
from stallwatch._core.errors.blame import (
    TOGETHER_S,
    Blame,
    Death,
    JobEnd,
    blame,
    unexplained_failure,
)
from stallwatch._core.errors.catalog import VANISHED
from stallwatch._core.errors.failure import Failure
from stallwatch._core.errors.lines import plain
from stallwatch._core.errors.memory import History
from stallwatch._core.findings import Finding
from stallwatch._core.timeouts import with_watchdog_lines
from stallwatch_server.diagnosis.rule import Rule, Verdict
from stallwatch_server.diagnosis.rules.crash.collective import with_culprits
from stallwatch_server.diagnosis.rules.crash.contents import with_contents
from stallwatch_server.diagnosis.rules.crash.deaths import job_end, was_stopped, watchdog_lines
from stallwatch_server.diagnosis.rules.crash.memory import gpu_memory, host_memory
from stallwatch_server.diagnosis.rules.crash.terminal import closed_terminal
from stallwatch_server.diagnosis.run_state import final_state, is_over
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Process, Snapshot

_LAST_OUTPUT_LINES = 15
_LAST_OUTPUT_CHARS = 2000
_LAUNCHER_TALK = re.compile(r"^.*(?:closing signal|failed \(exitcode)", re.MULTILINE)


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    snapshot = _without_restarted(snapshot, now)
    ended = [p for p in (*snapshot.ranks, *snapshot.launchers) if p.has_ended]
    if not ended:
        return []
    # A restart may be quicker than this rule, and must not hide why it was needed.
    last_heard_at = max((rank.heard_at for rank in snapshot.ranks), default=0)
    if snapshot.superseded and now - last_heard_at > TOGETHER_S:
        return []
    end = job_end(snapshot, now)
    blamed = blame(end)
    stopped_at = max(process.heard_at for process in ended)
    # What went wrong before a stop stands; what the stop brought about does not.
    came_first = bool(blamed and blamed.culprits and stopped_at - blamed.first.at > TOGETHER_S)
    if (
        not came_first
        and final_state(snapshot) == "stopped"
        and (found := closed_terminal(snapshot))
    ):
        return [found] if is_over(snapshot, now, thresholds) else None
    if blamed is None and is_over(snapshot, now, thresholds) and final_state(snapshot) == "failed":
        last = max((*snapshot.ranks, *snapshot.launchers), key=lambda process: process.heard_at)
        blamed = unexplained_failure(end, Death(Failure(VANISHED), last.heard_at, last.host))
    if blamed is None:
        return []
    if was_stopped(snapshot):
        return None if came_first else []
    news_at = max((d.at for d in end.deaths if d.failure.kind.role == "victim"), default=0)
    since = min(max(news_at, blamed.first.at), blamed.first.at + blamed.wait_s / 2)
    if now - since < blamed.wait_s and not (snapshot.superseded and blamed.culprits):
        return None
    crash = _finding(snapshot, blamed, end)
    for world in snapshot.worlds():
        if world.whole is None or blamed.first.failure.rank in world.by_rank:
            deaths = [d for d in end.deaths if not world.whole or d.failure.rank in world.by_rank]
            crash = with_culprits(crash, blamed.first.failure, world, deaths, now)
    if crash.cause == "nccl_timeout" and not crash.suspects and not snapshot.has_roles:
        crash = _by_output(crash, snapshot)
    return [crash]


def _by_output(crash: Finding, snapshot: Snapshot) -> Finding:
    """Where the ranks' reports name nobody, the lines that NCCL's watchdog printed still may."""
    lines, known = watchdog_lines(snapshot), snapshot.by_rank
    crash = with_watchdog_lines(crash, lines, snapshot.world_size, is_whole_log=False)
    suspects = [snapshot.suspect(known[s.rank]) if s.rank in known else s for s in crash.suspects]
    return dataclasses.replace(crash, suspects=suspects)


def _without_restarted(snapshot: Snapshot, now: float) -> Snapshot:
    """A world that starts again while other roles go on stays in the same attempt."""
    if not snapshot.has_roles:
        return snapshot
    started_at = {
        p.layout.role: p.started_at for p in sorted(snapshot.ranks, key=lambda p: p.started_at)
    }
    kept = [
        process
        for process in snapshot.ranks
        if not process.has_ended
        or now - process.heard_at <= TOGETHER_S
        or started_at[process.layout.role] <= process.heard_at
    ]
    return dataclasses.replace(snapshot, ranks=kept, whole=snapshot)


def _gpu_setup(snapshot: Snapshot, process: Process | None) -> GpuSetup:
    if process is None:
        return "unknown"
    if len(process.facts.replica_devices) > 1:
        return "data_parallel"
    gpus = len(process.facts.gpu_uuids)
    return "one_gpu_each" if gpus == 1 or (not gpus and snapshot.world_size > 1) else "unknown"


def _finding(snapshot: Snapshot, blamed: Blame, end: JobEnd) -> Finding:
    """Adds what only a monitored run knows."""
    failure, known = blamed.first.failure, snapshot.by_rank
    process = None if failure.rank is None else known.get(failure.rank)
    history, advice = History(), None
    facts: dict[str, Any] = {}
    if process and failure.kind.cause == "cuda_oom":
        history, facts = gpu_memory(snapshot, process)
        history, contents = with_contents(history, failure, snapshot, process)
        facts |= contents
    elif process and failure.kind.cause == "killed":
        advice, facts = host_memory(snapshot, process)
    if process and "status" in process.reported_at:
        facts["step"] = process.status.step + 1
    if not failure.type:
        facts["last_output"] = _last_output(snapshot, blamed.first.host)
    first_rank = process.first_rank if process else 0
    crash = crash_finding(blamed, end, _gpu_setup(snapshot, process), history, first_rank)
    culprits = [known[s.rank] for s in crash.suspects if s.rank in known]
    return dataclasses.replace(
        crash,
        title=crash.title + (snapshot.describe_places(culprits) if snapshot.has_roles else ""),
        advice=advice or crash.advice,
        began_at=blamed.first.at,
        evidence=crash.evidence | {k: v for k, v in facts.items() if v is not None},
        suspects=[
            snapshot.suspect(known[s.rank], s.replica) if s.rank in known else s
            for s in crash.suspects
        ],
    )


def _last_output(snapshot: Snapshot, host: str | None) -> str | None:
    tails = [p.ending.stderr_tail for p in snapshot.launchers if p.ending and p.host == host]
    own = _LAUNCHER_TALK.split(plain(next(filter(None, tails), "")))[0]
    lines = [line for line in own.splitlines() if not line.startswith("stallwatch: ")]
    return "\n".join(lines[-_LAST_OUTPUT_LINES:]).strip()[-_LAST_OUTPUT_CHARS:] or None


RULE = Rule("crash", judge, is_prompt=True)
