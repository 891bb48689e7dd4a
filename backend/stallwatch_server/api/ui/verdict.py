"""The one sentence that sums up a run, for the dashboard and for `stallwatch status`."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from stallwatch._core.findings import SEVERITIES
from stallwatch._core.wording import duration, listed
from stallwatch_server import lockout_wording
from stallwatch_server.api.replies import RunFinding, Tone, Verdict
from stallwatch_server.diagnosis.judge import ALL_RULES
from stallwatch_server.run_states import RunState
from stallwatch_server.snapshot import Snapshot
from stallwatch_server.store.records.findings import notable_findings
from stallwatch_server.store.records.runs import Attempt, Run

_LAST_MOMENTS_S = 5.0
_MIN_LULL_S = 5.0
_STATES: dict[RunState, tuple[Tone, str]] = {
    "running": ("good", "Training is healthy"),
    "hung": ("critical", "The job has stopped making steps"),
    "no_contact": ("warning", "Out of contact: the job may still be running"),
    "finished": ("good", "Finished"),
    "failed": ("critical", "The job failed"),
    "stopped": ("neutral", "Stopped from outside"),
}


def ranked_findings(
    connection: sa.Connection,
    run: Run,
    attempts: list[Attempt],
    newest: int = 0,
    named: str | None = None,
) -> list[RunFinding]:
    """Those that a verdict needs, the newest and the named one. What matters most comes first."""
    numbers: dict[int | None, int] = {attempt.key: attempt.number for attempt in attempts}
    latest_key, latest = (attempts[-1].key, attempts[-1].number) if attempts else (None, 0)
    hang_since, found = run.heard_at - _LAST_MOMENTS_S, []
    for stored, key in notable_findings(connection, run.key, latest_key, hang_since, newest, named):
        attempt = numbers.get(key, latest)
        current = stored.state == "open" and attempt == latest
        found.append(RunFinding(**vars(stored), attempt=attempt, current=current))
    return sorted(found, key=_precedence)


def _precedence(finding: RunFinding) -> tuple[bool, int, bool, bool]:
    if not finding.current:
        return True, 0, False, False  # the past stays newest first
    kinds = (finding.kind != "restart_loop", finding.kind not in ("crash", "hang"))
    return False, -SEVERITIES.index(finding.severity), *kinds


def lull_s(snapshot: Snapshot) -> float | None:
    """How long no rank has finished a step, if that is unusually long. It may yet be harmless."""
    statuses = [rank.status for rank in snapshot.ranks if not rank.has_ended]
    since_s = min((status.since_step_s for status in statuses), default=0.0)
    slowest_s = max((status.slowest_s.get("step", 0.0) for status in statuses), default=0.0)
    return since_s if since_s > max(_MIN_LULL_S, 2 * slowest_s) else None


def verdict(
    run: Run, attempts: list[Attempt], ranked: list[RunFinding], lull: float | None
) -> Verdict:
    tone, title = _STATES[run.state]
    alarms = [finding for finding in ranked if finding.severity != "info"]
    leading = [finding for finding in alarms if finding.current]
    if run.state == "no_contact":
        if run.token_revoked_at is not None:
            return Verdict(tone=tone, title=lockout_wording.TITLE, advice=lockout_wording.ADVICE)
        leading = []  # what was true when it last spoke may be so no longer
    elif run.state in ("failed", "stopped"):
        # A hang is resolved when its job is killed, and is still why the job ended.
        leading = [f for f in leading if f.severity == "critical"] or [
            f
            for f in alarms
            if f.kind == "hang" and (f.resolved_at or 0) >= run.heard_at - _LAST_MOMENTS_S
        ]
    if leading:
        first = leading[0]
        return Verdict(tone=first.severity, title=first.title, finding_id=first.id)
    if run.failing_rules and tone == "good":
        tone, title = (
            "warning",
            f"Not fully checked: {_rules(run.failing_rules)} failed on this run",
        )
    elif run.state == "running" and not (attempts and attempts[-1].steps):
        tone, title = "neutral", "Starting up: no step has finished yet"
    elif run.state == "running" and lull is not None:
        tone, title = "neutral", f"No step has finished for {duration(lull)}"
    return Verdict(tone=tone, title=title)


def _rules(names: Sequence[str]) -> str:
    if ALL_RULES in names:
        return "the rules"
    return f"the rule{'s' if len(names) > 1 else ''} {listed(list(names))}"
