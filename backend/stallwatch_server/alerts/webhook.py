"""An alert as signed JSON, for programs."""

from __future__ import annotations

import hashlib
import hmac
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from standardwebhooks import Webhook

from stallwatch._core.findings import Finding
from stallwatch_server.alerts.notice import notice_of
from stallwatch_server.store.records.alerts import Alert
from stallwatch_server.store.records.endings import Ending

_RUN_FIELDS = ("id", "name", "project", "owner", "state", "world_size", "steps")


def message(alert: Alert, server_url: str) -> dict[str, Any]:
    """The evidence stays out: with a thousand stacks it is too large for most receivers."""
    notice, finding = notice_of(alert, server_url), alert.finding
    return {
        "id": f"{alert.run.id or 'server'}-{alert.key}",
        "event": alert.event,
        "at": alert.created_at,
        "severity": alert.severity,
        "title": notice.title,
        "advice": notice.advice,
        "cost": notice.cost,
        "url": notice.link,
        "run": {name: getattr(alert.run, name) for name in _RUN_FIELDS},
        "finding": finding and _short(finding),
        **({"ending": _ending(alert.ending)} if alert.ending else {}),
        **({"server": alert.server, "detail": alert.detail} if alert.server else {}),
    }


def _short(finding: Finding) -> dict[str, Any]:
    return {name: value for name, value in finding.as_json().items() if name != "evidence"}


def _ending(ending: Ending) -> dict[str, Any]:
    loss, findings = ending.loss and asdict(ending.loss), list(map(_short, ending.findings))
    return {**vars(ending), "loss": loss, "findings": findings}


def signature_headers(message_id: str, body: bytes, secret: str, now: float) -> dict[str, str]:
    """The time is signed too, so that a receiver can refuse a replay."""
    timestamp = str(int(now))
    digest = hmac.new(secret.encode(), timestamp.encode() + b"." + body, hashlib.sha256)
    signed_at = datetime.fromtimestamp(int(now), timezone.utc)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": Webhook(secret.encode()).sign(message_id, signed_at, body.decode()),
        # Released before the standard ones, and receivers rely on them.
        "X-Stallwatch-Timestamp": timestamp,
        "X-Stallwatch-Signature": "sha256=" + digest.hexdigest(),
    }
