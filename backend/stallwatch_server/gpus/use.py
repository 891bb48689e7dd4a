"""Whether a GPU is free. That takes a fresh reading, and never the mere lack of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stallwatch._core.columns import Column
from stallwatch_server.store.records.gpu_history import RunLabel
from stallwatch_server.store.records.gpus import LiveGpu
from stallwatch_server.store.records.runs import Run

CURRENT_S = 10
SILENT_S = 30
# A container lists no other container's processes, but sees their load. The driver of an idle GPU
# holds some hundreds of MiB.
BUSY_MIB, BUSY_PERCENT = 1024, 10

State = Literal[
    "in_use",
    "occupied",  # by a process of no live run
    "free",
    "no_contact",  # with the run that was on it
    "partly_seen",  # under MIG, where a job may see only its own instances
    "unseen",
    "lost",
]


@dataclass(frozen=True)
class Use:
    state: State
    runs: Sequence[Run | RunLabel]  # on it, or on it when they lost contact
    readings: dict[Column, float]


def current(reports: Sequence[LiveGpu], now: float) -> list[LiveGpu]:
    """A lost GPU has no readings to go by."""
    return [r for r in reports if r.gpu.lost or now - r.read_at <= CURRENT_S + r.paced_s]


def use_of(
    reports: Sequence[LiveGpu], silent: Sequence[RunLabel], was_lost: bool, now: float
) -> Use:
    """``silent`` are the runs out of contact that were the last to use it."""
    fresh = current(reports, now)
    readings: dict[Column, float] = {}
    for report in fresh:
        readings |= report.readings
    on_it = [report for report in reports if report.ranks]
    heard = [r.run for r in on_it if any(now - rank.heard_at <= SILENT_S for rank in r.ranks)]
    unheard: list[Run | RunLabel] = [*(report.run for report in on_it), *silent]
    if any(report.gpu.lost for report in fresh) or (was_lost and not fresh):
        return Use("lost", heard, {})
    if heard:
        return Use("in_use", heard, readings)
    if (
        any(report.gpu.process_mib for report in fresh)
        or readings.get("memory_used_mib", 0) > BUSY_MIB
        or readings.get("utilization_percent", 0) > BUSY_PERCENT
    ):
        return Use("occupied", unheard, readings)
    if any(report.gpu.mig_uuids for report in fresh):
        return Use("partly_seen", unheard, readings)
    if "memory_used_mib" in readings or any(report.gpu.process_mib == {} for report in fresh):
        return Use("free", [], readings)
    return Use("no_contact" if unheard else "unseen", unheard, readings)
