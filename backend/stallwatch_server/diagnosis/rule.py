"""What a rule is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Snapshot


@dataclass(frozen=True)
class Hold:
    """Too little to open a finding, and too much to resolve one that is open."""

    incident: str = ""


# An empty list: all is well. None: the data cannot tell, which resolves nothing.
Verdict = Sequence[Finding | Hold] | None


@dataclass(frozen=True)
class Rule:
    name: str  # stored with each finding: never rename
    judge: Callable[[Snapshot, float, Thresholds], Verdict]
    clear_s: float = 0.0  # how long all must be well before a finding resolves
    # About a job that is training: not applied during a hang or after a crash, and its findings
    # end with the attempt.
    while_training: bool = False
    # It needs no wait to be sure, so a busy server applies it as soon as a run has news.
    is_prompt: bool = False
    # Proof that a finding which the rule no longer sees is over. What it sees next is a new one.
    has_recovered: Callable[[Finding, Snapshot], bool] = lambda finding, snapshot: False
    # How long the all-clear still waits after such proof, in case the trouble is back at once.
    relapse_s: Callable[[Finding, Snapshot], float] = lambda finding, snapshot: 0.0
