"""The one sentence that sums up an attempt, and which finding lies behind it."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from stallwatch._core.findings import SEVERITIES
from stallwatch._core.wording import listed
from stallwatch_server import lockout_wording
from stallwatch_server.api.replies import RunFinding, Tone, Verdict
from stallwatch_server.api.ui.lull import NO_RANK, Unmonitored
from stallwatch_server.diagnosis.judge import ALL_RULES
from stallwatch_server.incident_wording import closing_words, cost_words, is_at_its_end
from stallwatch_server.run_states import ENDED, RunState
from stallwatch_server.store.records.findings import is_bygone, notable_findings
from stallwatch_server.store.records.runs import Attempt, Run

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
    shown: Attempt | None,
    newest: int = 0,
    named: str | None = None,
) -> list[RunFinding]:
    """First those that ``shown`` has or ended with, by gravity; then the newest and the named."""
    numbers: dict[int | None, int] = {attempt.key: attempt.number for attempt in attempts}
    latest = attempts[-1].number if attempts else 0
    found = []
    shown_key = shown.key if shown else None
    for stored, key in notable_findings(connection, run.key, shown_key, newest, named):
        attempt = numbers.get(key, latest)
        if is_gone := is_bygone(stored, key):
            attempt = max(
                (a.number for a in attempts if a.started_at <= stored.opened_at), default=0
            )
        is_own = attempt == (shown.number if shown else 0) and not is_gone
        closing = closing_words(stored)
        found.append(
            RunFinding(
                **vars(stored),
                attempt=attempt,
                current=is_own and is_at_its_end(stored),
                closing=closing,
                cost=closing and cost_words(stored),
            )
        )
    return sorted(found, key=_precedence)


def _precedence(finding: RunFinding) -> tuple[bool, int, bool, bool]:
    if not finding.current:
        return True, 0, False, False  # the past stays newest first
    kinds = (finding.kind != "restart_loop", finding.kind not in ("crash", "hang"))
    return False, -SEVERITIES.index(finding.severity), *kinds


def verdict(run: Run, state: RunState, ranked: list[RunFinding], lull: Verdict | None) -> Verdict:
    """``state`` is that of the attempt which is shown."""
    tone, title = _STATES[state]
    if state == run.state == "no_contact" and run.token_revoked_at is not None:
        return Verdict(tone=tone, title=lockout_wording.TITLE, advice=lockout_wording.ADVICE)
    leading = [finding for finding in ranked if finding.current and finding.severity != "info"]
    if state == "failed":  # a mere warning is not why
        leading = [finding for finding in leading if finding.severity == "critical"]
    elif state == "running" and lull is not None and lull.is_paused:
        return lull
    elif state == "no_contact":
        # What was true when it last spoke may be so no longer, unless that was its last word.
        leading = [f for f in leading if f.kind == "hang" and f.closed_as == "lost"]
    elif state not in ENDED and lull is not NO_RANK:
        leading = [finding for finding in leading if finding.state == "open"]
    if leading:
        first = leading[0]
        return Verdict(tone=first.severity, title=first.title, finding_id=first.id)
    if state == "finished" and isinstance(lull, Unmonitored):
        return lull
    if run.failing_rules and tone == "good":
        title = f"Not fully checked: {_rules(run.failing_rules)} failed on this run"
        advice = "This is Stallwatch's fault, not your job's. The server's log has the traceback."
        return Verdict(tone="warning", title=title, advice=advice)
    return lull if lull and state == "running" else Verdict(tone=tone, title=title)


def _rules(names: Sequence[str]) -> str:
    if ALL_RULES in names:
        return "the rules"
    return f"the rule{'s' if len(names) > 1 else ''} {listed(list(names))}"
