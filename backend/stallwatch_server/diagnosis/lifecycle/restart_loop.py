"""A job that fails in the same way after each restart: one finding stands for all the failures."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch._core.findings import Finding, Suspect
from stallwatch._core.wording import listed

ATTEMPTS = 3
OCCASIONAL_S = 3600.0  # a job that advances, and fails more rarely than this, is in no loop
_SPARE_STEPS = 10
# These come from outside: a scheduler, a person, or a machine that is taken away.
_INTERRUPTIONS = ("preempted", "time_limit", "stopped", "hung_up", "terminated", "vanished")
_KEPT_EVIDENCE = ("error", "stacks", "signal", "exit_code")


@dataclass(frozen=True)
class FailedAttempt:
    failure: Finding
    steps: int
    resumed_from_step: int | None = None

    @property
    def reached_step(self) -> int:
        return (self.resumed_from_step or 0) + self.steps


def can_repeat(finding: Finding) -> bool:
    is_failure = finding.kind in ("hang", "crash") and finding.severity != "info"
    return is_failure and finding.cause not in _INTERRUPTIONS


def signature(failure: Finding) -> str:
    """Equal for the same failure. Ranks, hosts and messages may differ, and so may folders."""
    at = failure.location
    place = at and f"{os.path.basename(at.file)}:{at.line}"
    error_type = (failure.evidence.get("error") or {}).get("type")
    return f"{failure.kind} {failure.cause} {place} {error_type}"


def is_loop(failed: Sequence[FailedAttempt]) -> bool:
    """For attempts that follow each other, and have the same failure."""

    def is_occasional(before: FailedAttempt, after: FailedAttempt) -> bool:
        if after.resumed_from_step is None:
            got_further = after.steps not in (0, before.steps)
        else:
            got_further = after.reached_step > before.reached_step
        return got_further and after.failure.opened_at - before.failure.opened_at > OCCASIONAL_S

    pairs = itertools.pairwise(failed)
    return len(failed) >= ATTEMPTS and not any(itertools.starmap(is_occasional, pairs))


def describe(failed: Sequence[FailedAttempt], count: int) -> Finding:
    """``failed`` are the latest of the loop's ``count`` attempts."""
    first, latest = failed[0].failure, failed[-1].failure
    steps = [attempt.steps for attempt in failed]
    # A failure that comes at a fixed step is soon passed; one that comes by chance takes longer.
    margin = 1.25 if len(set(steps)) == 1 else 2
    evidence = {key: latest.evidence[key] for key in _KEPT_EVIDENCE if key in latest.evidence}
    evidence |= {"attempts": count, "steps_to_pass": int(margin * max(steps)) + _SPARE_STEPS}
    suspects = _common_suspects([attempt.failure for attempt in failed])
    return Finding(
        kind="restart_loop",
        cause=latest.cause,
        severity="critical",
        title=f"Restart loop, {count} attempts in a row: {latest.title}",
        advice=f"{_where(failed, suspects)} {_progress(failed)} {latest.advice}",
        evidence=evidence,
        suspects=suspects,
        location=latest.location,
        incident=signature(latest),
        rule="restart_loop",
        began_at=first.began_at,
    )


def is_past(loop: Finding, steps: int) -> bool:
    """By the latest attempt's steps."""
    return bool(steps >= loop.evidence["steps_to_pass"])


def _common_suspects(failures: Sequence[Finding]) -> list[Suspect]:
    """Only what every failure names: a worker, or else its host, or else its rank."""
    for keep in (lambda s: s, lambda s: Suspect(host=s.host), lambda s: Suspect(s.rank)):
        named = [dict.fromkeys(map(keep, failure.suspects)) for failure in failures]
        if common := [s for s in named[-1] if s != Suspect() and all(s in n for n in named)]:
            return common
    return []


def _where(failed: Sequence[FailedAttempt], suspects: list[Suspect]) -> str:
    latest = failed[-1].failure
    what = f"Each attempt {'hangs' if latest.kind == 'hang' else 'fails'}"
    at = latest.location
    what += f" at {os.path.basename(at.file)}:{at.line}" if at else " in the same way"
    if hosts := sorted({suspect.host for suspect in suspects if suspect.host}):
        return f"{what}, on {listed(hosts) if len(hosts) < 4 else f'the same {len(hosts)} hosts'}."
    moves = all(any(s.host for s in attempt.failure.suspects) for attempt in failed)
    return f"{what}, and not always on the same host." if moves else f"{what}."


def _progress(failed: Sequence[FailedAttempt]) -> str:
    before, latest = failed[-2:][0], failed[-1]
    if not latest.steps:
        return "The job does not advance: it fails before its first step."
    earlier, start = before.resumed_from_step or 0, latest.resumed_from_step
    if start is None:
        counts = listed([f"{attempt.steps:,}" for attempt in failed])
        return (
            "The job shows no sign of advancing: the latest attempt restored no count of steps, "
            f"and the last {len(failed)} failed after {counts} steps."
        )
    if start > earlier:
        return (
            f"The job advances between failures: it resumed from step {earlier:,}, "
            f"and then from step {start:,}."
        )
    return f"The job does not advance: it resumed from step {start:,} again."
