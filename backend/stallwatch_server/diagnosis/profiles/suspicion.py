"""What a finding says about lost time, and whom to ask for a profile of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stallwatch._core import phases
from stallwatch._core.columns import column_of
from stallwatch._core.findings import Finding
from stallwatch._core.phases import Phase
from stallwatch_server.diagnosis.signals import robust
from stallwatch_server.snapshot import Answers, Process, Question, Snapshot

FIRST_REPEAT_S, LONGEST_REPEAT_S = 60.0, 3600.0
SPACING_S = 10.0  # between any two profiles of an attempt
_RECENT_STEPS = 16


@dataclass(frozen=True)
class Suspicion:
    finding: Finding
    phase: Phase
    extra_ms: float  # in each step

    @classmethod
    def of(cls, finding: Finding) -> Suspicion | None:
        """None if no line could explain it, as when a GPU is throttled."""
        evidence = finding.evidence
        if finding.cause not in ("compute", "data", "host") or "input_size_ratio" in evidence:
            return None
        if finding.kind == "bottleneck":
            phase: Phase = "data" if finding.cause == "data" else "other"
            return cls(finding, phase, evidence["cost_share"] * evidence["step_ms"])
        if finding.kind == "slowdown":
            lost_ms = evidence["step_ms"] - evidence["step_ms_before"]
        elif finding.kind == "straggler" and "extra_ms" in evidence:
            lost_ms = evidence["extra_ms"]
        else:
            return None
        if evidence.get("extra_gc_ms", 0) >= lost_ms / 2:  # the finding says so already
            return None
        return cls(finding, evidence["phase"], lost_ms)

    @property
    def purpose(self) -> str:
        return f"{self.finding.id} {self.finding.cause}"

    def earlier(self, snapshot: Snapshot) -> list[Answers]:
        """What has been asked for its sake, newest first."""
        suspects = {suspect.rank for suspect in self.finding.suspects}
        return [
            answers
            for answers in snapshot.profiles()
            if answers.question.purpose == self.purpose
            and (not suspects or (answers.question.ranks or [-1])[0] in suspects)
        ]

    def question(self, snapshot: Snapshot, now: float) -> Question | None:
        """Again as the finding ages, ever more rarely: the slow line may have become another."""
        if any(now - answers.asked_at < SPACING_S for answers in snapshot.profiles()):
            return None
        if earlier := self.earlier(snapshot):
            age_s = earlier[0].asked_at - self.finding.opened_at
            if now - earlier[0].asked_at < min(max(age_s, FIRST_REPEAT_S), LONGEST_REPEAT_S):
                return None
        if (slow := self._slowest(snapshot)) is None:
            return None
        peer = snapshot.by_rank.get(self.finding.evidence.get("peer_rank", -1))
        return Question(
            "profile",
            [slow.rank, peer.rank] if peer and _answers(peer) else [slow.rank],
            before_step=self.finding.evidence.get("since_step"),
            purpose=self.purpose,
        )

    def _slowest(self, snapshot: Snapshot) -> Process | None:
        named = {suspect.rank for suspect in self.finding.suspects}
        ranks = [r for r in snapshot.ranks if _answers(r) and (not named or r.rank in named)]
        if not ranks:
            return None
        spent_ms = recent_ms(snapshot, self.phase)
        return max(ranks, key=lambda rank: spent_ms.get(str(rank.rank), 0.0))


def _answers(process: Process) -> bool:
    return "profile" in (process.facts.captures or ()) and not process.has_ended


def recent_ms(snapshot: Snapshot, phase: Phase | Literal["gc"]) -> dict[str, float]:
    """By lane, the usual time of the phase, or of all of compute, in the latest steps."""
    window = snapshot.windows["steps"]
    is_known = np.isfinite(window.last("step_ms", _RECENT_STEPS))
    is_known &= np.isnan(window.last("unsplit_ms", _RECENT_STEPS))
    spent_ms = sum(
        np.fmax(window.last(column_of(part), _RECENT_STEPS), 0.0)
        for part in (phases.COMPUTE if phase in phases.COMPUTE else (phase,))
    )
    means = np.nan_to_num(robust.known_mean(np.where(is_known, spent_ms, np.nan)))
    return dict(zip(window.lanes, means.tolist(), strict=True))
