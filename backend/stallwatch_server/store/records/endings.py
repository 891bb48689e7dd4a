"""What the message at the end of a run tells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from stallwatch._core.findings import SEVERITIES, Finding
from stallwatch_server.incident_wording import is_at_its_end
from stallwatch_server.loss import Loss
from stallwatch_server.store.records.findings import alarms_of
from stallwatch_server.store.records.runs import Run, attempts_of
from stallwatch_server.store.series.latest import latest_loss


@dataclass(frozen=True)
class Ending:
    ran_s: float
    steps: int
    attempts: int
    loss: Loss | None
    findings: Sequence[Finding]  # the gravest first


def ending_of(connection: sa.Connection, run: Run, ended_by: float) -> Ending:
    """While its message waits to be sent, the run may have been started again."""
    attempts = [a for a in attempts_of(connection, run.key) if a.started_at <= ended_by]
    key, ended_at = attempts[-1].key if attempts else None, min(run.heard_at, ended_by)

    standing = [f for f in alarms_of(connection, run.key, key) if is_at_its_end(f)]
    return Ending(
        ran_s=max(ended_at - run.started_at, 0.0),
        steps=sum(attempt.steps for attempt in attempts),
        attempts=len(attempts),
        loss=None if key is None else latest_loss(connection, key),
        findings=sorted(standing, key=lambda finding: -SEVERITIES.index(finding.severity)),
    )
