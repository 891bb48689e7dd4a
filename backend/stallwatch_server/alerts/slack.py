"""Alerts as Slack messages."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from typing import Any

from stallwatch._core.findings import SEVERITIES
from stallwatch._core.wire import clip
from stallwatch_server.alerts.notice import notice_of
from stallwatch_server.store.records.alerts import Alert

NAMED_FINDINGS = 3
DIGEST_CHARS = 1800  # Discord, which also takes these messages, stops at 2,000
_ICONS = {"critical": ":rotating_light:", "warning": ":warning:", "info": ":information_source:"}


def _text(words: str, limit_chars: int) -> str:
    """One line that can mention nobody.

    Escaping defuses ``<!channel>``. Look-alikes act on a bare ``@channel``, unless a space of
    no width breaks it.
    """
    words = " ".join(words.split())
    for allowed in range(limit_chars, 0, -10):
        escaped = html.escape(clip(words, allowed), quote=False)
        if len(escaped := re.sub(r"@(?=\w)", "@\u200b", escaped)) <= limit_chars:
            return escaped
    return "…"


def _code(words: str, limit_chars: int) -> str:
    return "`" + _text(words.replace("`", "'"), limit_chars) + "`"


def _icon(alert: Alert) -> str:
    if alert.event == "finished" and alert.severity == "info":
        return ":checkered_flag:"
    if alert.event == "ended":
        return ":black_square_for_stop:"
    return ":white_check_mark:" if alert.is_all_clear else _ICONS[alert.severity]


def _payload(lines: list[str]) -> dict[str, Any]:
    text = "\n".join(lines)
    section = {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}
    # `text` is the notification, and all that Slack's look-alikes show.
    return {"text": text, "blocks": [section]}


def message(alert: Alert, server_url: str) -> dict[str, Any]:
    notice, run = notice_of(alert, server_url), alert.run
    whose = ", ".join(filter(None, [run.project, run.owner]))
    whose = whose and f" ({_text(whose, 80)})"
    lines = [f"{_icon(alert)} *{_text(run.name, 100)}*{whose}: {_text(notice.title, 300)}"]
    if notice.detail:
        lines.append(_text(notice.detail, 600))
    for finding in alert.ending.findings[:NAMED_FINDINGS] if alert.ending else ():
        lines.append(f"*Ended with:* {_text(finding.title, 300)}")
    if notice.suspects:
        lines.append(f"*Suspects:* {_text(notice.suspects, 200)}")
    if alert.finding and not alert.is_all_clear and (place := alert.finding.location):
        file = place.file if len(place.file) <= 120 else "…" + place.file[-119:]
        source = " " + _code(place.source, 140) if place.source else ""
        lines.append(f"*Line:* {_code(f'{file}:{place.line}', 140)}{source}")
    if notice.advice:
        lines.append(f"*Fix:* {_text(notice.advice, 600)}")
    if notice.cost:
        lines.append(f"*Cost:* {notice.cost}")
    return _payload([*lines, f"<{notice.link}|Open in Stallwatch>"])


def digest(alerts: Sequence[Alert], server_url: str) -> dict[str, Any]:
    """Many alerts in one message: what is still wrong first, the worst at the top."""

    def urgency(alert: Alert) -> tuple[bool, int]:
        is_over = alert.finding is not None and alert.finding.state == "resolved"
        return alert.is_all_clear or is_over, -SEVERITIES.index(alert.severity)

    run_count = len({alert.run.key for alert in alerts})
    lines = [f"*{len(alerts)} alerts from {run_count} run{'s' if run_count > 1 else ''}*"]
    for shown, alert in enumerate(sorted(alerts, key=urgency)):
        notice = notice_of(alert, server_url)
        about = f"*{_text(alert.run.name, 50)}*: {_text(notice.title, 130)}"
        line = f"{_icon(alert)} {about} <{notice.link}|open>"
        if sum(len(earlier) + 1 for earlier in lines) + len(line) > DIGEST_CHARS:
            lines.append(f"<{server_url}/|and {len(alerts) - shown} more>")
            break
        lines.append(line)
    return _payload(lines)
