"""What runs have reported of each GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.findings import Cause, Kind, Severity
from stallwatch_server.store.records.runs import in_projects
from stallwatch_server.store.records.search import Projects
from stallwatch_server.store.schema import findings, processes, reports, runs

MAX_GPU_REPORTS = 20_000
MAX_PAST_FINDINGS = 5000
_decode_gpus = msgspec.msgpack.Decoder(list[wire.Gpu]).decode


@dataclass(frozen=True)
class GpuSighting:
    run_key: int
    host: str
    seen_at: float
    gpu: wire.Gpu


class Alarm(NamedTuple):
    run_id: str
    run_name: str
    run_key: int
    id: str
    kind: Kind
    cause: Cause | None
    severity: Severity
    state: Literal["open", "resolved"]
    title: str
    suspects: list[dict[str, Any]]
    opened_at: float


def gpu_sightings(connection: sa.Connection, projects: Projects) -> Iterator[GpuSighting]:
    """Newest first."""
    query = (
        sa.select(processes.c.run_key, processes.c.host, reports.c.received_at, reports.c.body)
        .select_from(reports.join(processes).join(runs, runs.c.key == processes.c.run_key))
        .where(reports.c.kind == "gpus", in_projects(projects))
        .order_by(reports.c.received_at.desc())
        .limit(MAX_GPU_REPORTS)
    )
    for run_key, host, received_at, body in connection.execute(query).all():
        for gpu in _decode_gpus(body):
            yield GpuSighting(run_key, host, received_at, gpu)


def recent_alarms(connection: sa.Connection, projects: Projects) -> list[Alarm]:
    """Newest first, without their evidence."""
    query = (
        sa.select(runs.c.id, runs.c.name, *(findings.c[name] for name in Alarm._fields[2:]))
        .join(runs, runs.c.key == findings.c.run_key)
        .where(findings.c.severity != "info", in_projects(projects))
        .order_by(findings.c.key.desc())
        .limit(MAX_PAST_FINDINGS)
    )
    return [Alarm(*row) for row in connection.execute(query)]
