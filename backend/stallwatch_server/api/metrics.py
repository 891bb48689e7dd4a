"""Figures for Prometheus. No label names a run or a project, whose number has no bound."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import sqlalchemy as sa
from fastapi import APIRouter, Response
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stallwatch._core.columns import Column
from stallwatch_server import clock
from stallwatch_server.access import Viewer
from stallwatch_server.diagnosis.judge import ALL_RULES
from stallwatch_server.diagnosis.rules import RULES
from stallwatch_server.run_states import RUN_STATES
from stallwatch_server.services import Server, Services
from stallwatch_server.store.records import alerts, findings, runs
from stallwatch_server.store.records.gpus import live_gpus
from stallwatch_server.store.series import retention

router = APIRouter()

MAX_LABELLED_GPUS = 4096
_RULE_NAMES = (*(rule.name for rule in RULES), ALL_RULES)
# column: metric, help, factor to the base unit
_GPU_READINGS: dict[Column, tuple[str, str, float]] = {
    "utilization_percent": ("gpu_utilization_ratio", "Share of time with a kernel running.", 0.01),
    "memory_used_mib": ("gpu_memory_used_bytes", "Memory in use.", 2**20),
    "power_w": ("gpu_power_watts", "Power drawn.", 1),
    "temperature_c": ("gpu_temperature_celsius", "Temperature.", 1),
}
_Projects = frozenset[str] | None


class _Gathered(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


@router.get("/metrics", response_class=Response)
def metrics(server: Server, viewer: Viewer) -> Response:
    """Runs, findings, alerts, GPUs and the server's own health, as Prometheus text."""
    with server.database.read() as connection:
        gathered = [
            *_of_runs(connection, viewer.projects),
            *_of_gpus(connection, viewer.projects),
            *_of_server(connection, server),
        ]
    return Response(generate_latest(_Gathered(gathered)), media_type="text/plain; version=0.0.4")


def _single(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"stallwatch_{name}", text, value)


def _labelled(
    name: str, text: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float]
) -> Metric:
    gauge = GaugeMetricFamily(f"stallwatch_{name}", text, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge


def _by_state(name: str, text: str, states: Sequence[str], counts: Mapping[str, int]) -> Metric:
    return _labelled(name, text, ["state"], {(state,): counts.get(state, 0) for state in states})


def _of_runs(connection: sa.Connection, projects: _Projects) -> Iterator[Metric]:
    yield _by_state("runs", "Runs.", RUN_STATES, runs.count_by_state(connection, projects))
    still_open = findings.count_open(connection, projects)
    yield _labelled(
        "open_findings",
        "Open findings of live runs.",
        ["kind", "severity"],
        {tuple(k): n for k, n in still_open.items()},
    )
    outbox = alerts.count_by_state(connection, projects)
    yield _by_state(
        "alerts", "Alerts in the outbox.", ("waiting", "sent", "failed", "unconfirmed"), outbox
    )


def _of_gpus(connection: sa.Connection, projects: _Projects) -> Iterator[Metric]:
    found = live_gpus(connection, projects, list(_GPU_READINGS))
    by_place = {(live.host, str(live.gpu.index)): live for live in found}
    lost = sum(live.gpu.lost for live in by_place.values())
    counts = {"ok": len(by_place) - lost, "lost": lost}
    yield _by_state("gpus", "GPUs that live runs report.", list(counts), counts)
    labelled = sorted(by_place)[:MAX_LABELLED_GPUS]
    for column, (name, text, factor) in _GPU_READINGS.items():
        values: dict[tuple[str, ...], float] = {
            place: by_place[place].readings[column] * factor
            for place in labelled
            if column in by_place[place].readings
        }
        yield _labelled(name, text, ["host", "gpu"], values)


def _of_server(connection: sa.Connection, server: Services) -> Iterator[Metric]:
    yield _single("stored_bytes", "Raw rows and rollups.", retention.stored_bytes(connection))
    yield _single("servers", "Servers that share the database.", len(server.presence.present))
    yield _single("connected_agents", "Agents on this server.", server.connected_agents)
    yield _single("queued_writes", "Writes that wait for the next commit.", server.writer.backlog)
    yield _single("lag_seconds", "Of storing or judging.", server.lag.seconds(clock.now()))
    age_s = clock.now() - server.presence.checked_in_at
    yield _single("check_in_age_seconds", "Since this server's last test write.", age_s)
    failing: dict[tuple[str, ...], float] = {(c.name,): c.failing for c in server.tasks}
    yield _labelled("task_failing", "1 while a background task fails.", ["task"], failing)
    counts = server.judge.failing_rules
    by_rule: dict[tuple[str, ...], float] = {(n,): counts[n] for n in _RULE_NAMES}
    yield _labelled("rule_failing", "Live runs on which a rule raises.", ["rule"], by_rule)
    yield from ProcessCollector(registry=None).collect()
