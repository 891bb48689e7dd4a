"""What an alert says, whatever carries it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch._core.findings import Suspect
from stallwatch._core.wire import TOKEN_REVOKED
from stallwatch._core.wording import duration, listed, numbered
from stallwatch_server import lockout_wording
from stallwatch_server.incident_wording import closing_words, cost_words
from stallwatch_server.store.records.alerts import NO_CONTACT, Alert
from stallwatch_server.store.records.endings import Ending

_NAMED_SUSPECTS = 4
_BEHIND_TITLE = "The server is behind, so its verdicts and alerts may be late"
_NO_CONTACT_ADVICE = (
    "The job may still be running, or its machines or their network may be down. "
    "Check the scheduler, and whether the machines can reach this server."
)


@dataclass(frozen=True)
class Notice:
    title: str
    link: str
    suspects: str | None = None
    advice: str | None = None
    cost: str | None = None
    detail: str | None = None


def notice_of(alert: Alert, server_url: str) -> Notice:
    if alert.server is not None:
        title = "The server has caught up" if alert.is_all_clear else _BEHIND_TITLE
        return Notice(title, f"{server_url}/", detail=alert.detail)
    link, finding = f"{server_url}/runs/{alert.run.id}", alert.finding
    if alert.ending is not None:
        return Notice(_end_title(alert.event, alert.ending), link)
    if finding is None:
        if alert.detail == TOKEN_REVOKED:
            return Notice(lockout_wording.TITLE, link, advice=lockout_wording.ADVICE)
        if alert.event == NO_CONTACT:
            title = f"Out of contact since step {alert.run.steps:,}"
            return Notice(title, link, advice=_NO_CONTACT_ADVICE)
        return Notice(f"Back in contact; the run's state is {alert.run.state}", link)
    link += f"/findings/{finding.id}"
    if alert.is_all_clear:
        closing = closing_words(finding) or "It had ended, and is back"
        return Notice(f"{closing}: {finding.title}", link, cost=cost_words(finding))
    return Notice(
        finding.title, link, _suspects(finding.suspects), finding.advice, cost_words(finding)
    )


def _end_title(outcome: str, ending: Ending) -> str:
    spent = [duration(ending.ran_s), f"{ending.steps:,} step{'' if ending.steps == 1 else 's'}"]
    spent += [f"{ending.attempts} attempts"] if ending.attempts > 1 else []
    count = len(ending.findings)
    trouble = f" with {count} finding{'s' if count > 1 else ''}" if count else ""
    loss = f"; last {ending.loss}" if ending.loss else ""
    return f"{outcome.capitalize()}{trouble} after {listed(spent)}{loss}"


def _suspects(suspects: Sequence[Suspect]) -> str | None:
    if len(suspects) <= _NAMED_SUSPECTS:
        return "; ".join(map(_suspect, suspects)) or None
    ranks = {suspect.rank for suspect in suspects if suspect.rank is not None}
    hosts = sorted({suspect.host for suspect in suspects if suspect.host})
    if len(ranks) < len(suspects):  # replicas or GPUs, which ranks do not tell apart
        named = map(_suspect, suspects[:_NAMED_SUSPECTS])
        return "; ".join([*named, f"{len(suspects) - _NAMED_SUSPECTS} more"])
    where = listed(hosts) if len(hosts) <= _NAMED_SUSPECTS else f"{len(hosts)} hosts"
    return numbered("rank", ranks) + (f" on {where}" if hosts else "")


def _suspect(suspect: Suspect) -> str:
    numbers = {"rank": suspect.rank, "replica": suspect.replica, "GPU": suspect.gpu}
    who = ", ".join(f"{noun} {number}" for noun, number in numbers.items() if number is not None)
    return " on ".join(filter(None, [who, suspect.host]))
