"""Alerts as Slack messages."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stallwatch._core.findings import SEVERITIES
from stallwatch._core.wire import clip
from stallwatch._core.wording import listed
from stallwatch_server.alerts.notice import Notice, notice_of
from stallwatch_server.incident_wording import closing_event, closing_words, is_closed
from stallwatch_server.store.records.alerts import Alert

NAMED_FINDINGS = 3
MESSAGE_CHARS = 1900  # Discord, which also takes these messages, stops at 2,000
_ICONS = {"critical": ":rotating_light:", "warning": ":warning:", "info": ":information_source:"}
_OVER_ICON = ":black_square_for_stop:"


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
        return _OVER_ICON
    return ":white_check_mark:" if alert.is_all_clear else _ICONS[alert.severity]


def _payload(lines: list[str]) -> dict[str, Any]:
    text = "\n".join(lines)
    section = {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}
    # `text` is the notification, and all that Slack's look-alikes show.
    return {"text": text, "blocks": [section]}


def message(alerts: Sequence[Alert], server_url: str) -> dict[str, Any]:
    """One alert, or one cause in many runs."""
    return _payload(_lines(alerts, _icon(_gravest(alerts)), [], server_url))


def first_message(
    alarms: Sequence[Alert], all_clears: Mapping[int, Alert], server_url: str
) -> dict[str, Any]:
    """Of a thread: the alarm, and where it stands now.

    ``all_clears`` has those of the alarms without a finding, by the alarm's key.
    """
    closings = [_closing(alarm, all_clears.get(alarm.key), server_url) for alarm in alarms]
    closed = [closing for closing in closings if closing is not None]
    still_open = [alarm for alarm, closing in zip(alarms, closings, strict=True) if not closing]
    if still_open:
        icon = _icon(_gravest(still_open))
    else:
        icon = ":white_check_mark:" if all(is_well for _, is_well in closed) else _OVER_ICON
    findings = [alarm.finding for alarm in alarms if alarm.finding]
    seen = [finding for finding in findings if finding.acknowledged_at is not None]
    by = sorted({finding.acknowledged_by for finding in seen if finding.acknowledged_by})
    counts = {
        "acknowledged" + (f" by {listed(by)}" if by else ""): len(seen),
        "muted": sum(alarm.is_muted for alarm in alarms),
    }
    if len(alarms) == 1:
        notes = [words for words, _ in closed] or ["Open"]
        notes += [note for note, count in counts.items() if count]
    else:
        counts = {"open": len(still_open), "over": len(closed), **counts}
        notes = [f"{count} {note}" for note, count in counts.items() if count]
    status = [] if notes == ["Open"] else [f"*Status:* {_text('; '.join(notes), 200)}"]
    return _payload(_lines(alarms, icon, status, server_url))


def _closing(alarm: Alert, all_clear: Alert | None, server_url: str) -> tuple[str, bool] | None:
    """How it ended, and whether that was a recovery."""
    if alarm.finding is not None:
        words = closing_words(alarm.finding)
        return (words, closing_event(alarm.finding) == "resolved") if words else None
    if all_clear is None:
        return None
    return notice_of(all_clear, server_url).title, all_clear.event != "ended"


def _gravest(alerts: Sequence[Alert]) -> Alert:
    return max(alerts, key=lambda alert: SEVERITIES.index(alert.severity))


def _lines(alerts: Sequence[Alert], icon: str, status: list[str], server_url: str) -> list[str]:
    alert = _gravest(alerts)
    notice, run = notice_of(alert, server_url), alert.run
    whose = ", ".join(filter(None, [run.project, run.owner]))
    subject = f"*{_text(run.name, 100)}*" + (whose and f" ({_text(whose, 80)})")
    runs = {each.run.key: each.run for each in alerts}
    if len(runs) > 1:
        subject = f"*{len(runs)} runs*, such as {subject}"
    lines = [f"{icon} {subject}: {_text(notice.title, 300)}", *status, *_details(alert, notice)]
    links = f"<{notice.link}|Open in Stallwatch>"
    if len(runs) == 1:
        return [*lines, links]
    links = f"<{notice.link}|Open that one in Stallwatch> or <{server_url}/|see all runs>"
    room_chars = MESSAGE_CHARS - sum(len(line) + 1 for line in (*lines, links))
    return [*lines, _names([run.name for run in runs.values()], room_chars), links]


def _details(alert: Alert, notice: Notice) -> list[str]:
    lines = [_text(notice.detail, 600)] if notice.detail else []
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
    return lines


def _names(names: Sequence[str], room_chars: int) -> str:
    shown: list[str] = []
    for name in (_text(name, 50) for name in names):
        if (room_chars := room_chars - len(name) - 2) < 0 and shown:
            return f"*Runs:* {listed([*shown, f'{len(names) - len(shown)} more'])}"
        shown.append(name)
    return f"*Runs:* {listed(shown)}"


def digest(alerts: Sequence[Alert], server_url: str) -> dict[str, Any]:
    """A few unrelated alerts, with a line for each: what is still wrong first, the worst on top."""

    def urgency(alert: Alert) -> tuple[bool, int]:
        is_over = alert.finding is not None and is_closed(alert.finding)
        return alert.is_all_clear or is_over, -SEVERITIES.index(alert.severity)

    run_count = len({alert.run.key for alert in alerts})
    lines = [f"*{len(alerts)} alerts from {run_count} run{'s' if run_count > 1 else ''}*"]
    for alert in sorted(alerts, key=urgency):
        notice = notice_of(alert, server_url)
        start, link = f"{_icon(alert)} *{_text(alert.run.name, 40)}*:", f"<{notice.link}|open>"
        room_chars = MESSAGE_CHARS // len(alerts) - len(start) - len(link)
        lines.append(f"{start} {_text(notice.title, max(room_chars, 40))} {link}")
    return _payload(lines)
