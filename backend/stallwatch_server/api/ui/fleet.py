"""Every GPU that runs have reported: who uses it now, and what it has been suspected of."""

from __future__ import annotations

from collections import defaultdict

from fastapi import APIRouter
from msgspec.structs import asdict

from stallwatch._core.columns import Column
from stallwatch._core.findings import Cause
from stallwatch_server import clock
from stallwatch_server.access import Viewer
from stallwatch_server.api.replies import Fleet, FleetGpu, GpuFinding, GpuUser
from stallwatch_server.api.ui.push import pushed
from stallwatch_server.services import Server
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import gpu_history
from stallwatch_server.store.records.gpu_history import Alarm, GpuSighting
from stallwatch_server.store.records.gpus import LiveGpu, live_gpus
from stallwatch_server.store.records.search import Projects

router = APIRouter(prefix="/api/ui")

READINGS: list[Column] = ["utilization_percent", "memory_used_mib", "temperature_c", "power_w"]
CURRENT_S = 10
_CARD_CAUSES: tuple[Cause, ...] = ("compute", "throttled", "gpu_lost", "ecc", "xid")
MAX_FINDINGS_PER_GPU = 20


@router.websocket("/live/gpus")
@pushed
def follow_gpus(server: Server, viewer: Viewer) -> Fleet:
    return _fleet(server.database, viewer.projects)


def _fleet(database: Database, projects: Projects) -> Fleet:
    latest: dict[str, GpuSighting] = {}
    # An index names a card only within one run: cards get swapped and renumbered.
    uuid_at: dict[tuple[int, str, int], str] = {}
    live: dict[str, list[LiveGpu]] = defaultdict(list)
    history: dict[str | None, list[Alarm]] = defaultdict(list)
    with database.read() as connection:
        for seen in gpu_history.gpu_sightings(connection, projects):
            uuid_at[seen.run_key, seen.host, seen.gpu.index] = seen.gpu.uuid
            latest.setdefault(seen.gpu.uuid, seen)
        for report in live_gpus(connection, projects, READINGS):
            live[report.gpu.uuid].append(report)
        for alarm in gpu_history.recent_alarms(connection, projects):
            for uuid in {uuid_at.get((alarm.run_key, s["host"], s["gpu"])) for s in alarm.suspects}:
                history[uuid].append(alarm)
    gpus = (_describe(seen, live[uuid], history[uuid]) for uuid, seen in latest.items())
    return Fleet(gpus=sorted(gpus, key=lambda gpu: (gpu.host, gpu.index, gpu.uuid)))


def _describe(seen: GpuSighting, live: list[LiveGpu], alarms: list[Alarm]) -> FleetGpu:
    current = (report for report in live if clock.now() - report.read_at <= CURRENT_S)
    # A bug in a script names a GPU too, and says nothing against it.
    doubts = (a for a in alarms if a.kind == "hardware" or a.cause in _CARD_CAUSES)
    return FleetGpu(
        **asdict(seen.gpu),
        host=seen.host,
        seen_at=round(seen.seen_at),
        users=[GpuUser.model_validate(report.user) for report in live if report.user],
        readings={c: round(value) for report in current for c, value in report.readings.items()},
        findings=[GpuFinding.model_validate(alarm) for alarm in alarms[:MAX_FINDINGS_PER_GPU]],
        finding_count=len(alarms),
        troubled_runs=len({alarm.run_id for alarm in alarms}),
        doubted_runs=len({alarm.run_id for alarm in doubts}),
    )
