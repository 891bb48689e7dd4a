"""CPU time and memory of the agent's threads and its witness."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.agent.stage import Job, Stage, Workload
from benchmarks.figures import Figure
from benchmarks.processes import cpu_s, rss_mb

USUAL = Workload(blocks=8, width=128, device_ms=99)
SLOW = Workload(blocks=8, width=128, device_ms=30_000)
FAST = Workload(blocks=12, width=128)
TINY = Workload(blocks=1, width=2)
MILLION, READINGS = 1_000_000, 100
TARGET_SLOW_PERCENT = 0.3
TARGET_PERCENT, TARGET_MB, FLAT_MB = 0.5, 40, 2


def measure(stage: Stage) -> Iterator[Figure]:
    with stage.job(USUAL, "none") as bare:
        bare_mb = rss_mb(bare.train(10).pid)
    with stage.job(USUAL, "run") as job:
        pid = job.train(30).pid
        percent, _ = _background_cpu(job, pid, steps=300)
        rank_mb, witness_mb = rss_mb(pid) - bare_mb, rss_mb(_witness_of(pid))
    yield Figure(
        "Agent's threads and witness at 10 steps a second",
        f"{percent:.2f}% of a core",
        f"{TARGET_PERCENT}%",
        percent <= TARGET_PERCENT,
    )
    with stage.job(FAST, "run") as job:
        percent, steps_per_s = _background_cpu(job, job.train(2000).pid, steps=10_000)
    yield Figure(f"at {steps_per_s:,.0f} steps a second", f"{percent:.2f}% of a core")
    yield Figure(
        "Resident memory added",
        f"{rank_mb + witness_mb:.0f} MB: {rank_mb:.0f} in the rank, {witness_mb:.0f} witness",
        f"{TARGET_MB} MB",
        rank_mb + witness_mb <= TARGET_MB,
    )
    # The heap first grows to hold the busiest second. A leak would go on after that.
    early_mb, late_mb = _growth_mb(stage)
    yield Figure(
        "its growth over a million steps",
        f"{early_mb:+.1f} MB in the first half, {late_mb:+.1f} MB in the second",
        f"flat: under {FLAT_MB} MB in the second",
        late_mb < FLAT_MB,
    )


def measure_slow(stage: Stage) -> Iterator[Figure]:
    with stage.job(SLOW, "run") as job:
        # Until it has seen a few steps, the watchdog takes each for a stall.
        percent, _ = _background_cpu(job, job.train(3).pid, steps=2)
    yield Figure(
        "Agent's threads and witness with steps of 30 s",
        f"{percent:.2f}% of a core",
        f"{TARGET_SLOW_PERCENT}%",
        percent <= TARGET_SLOW_PERCENT,
    )


def _background_cpu(job: Job, pid: int, steps: int) -> tuple[float, float]:
    """Percent of a core, and steps a second. Without DDP, all other threads are the agent's."""
    witness = _witness_of(pid)

    def background_s() -> float:
        return cpu_s(pid) - _thread_cpu_s(Path(f"/proc/{pid}/task/{pid}")) + cpu_s(witness)

    before_s = background_s()
    wall_s = job.train(steps).wall_s
    return 100 * (background_s() - before_s) / wall_s, steps / wall_s


def _growth_mb(stage: Stage) -> tuple[float, float]:
    with stage.job(TINY, "run") as job:
        witness = _witness_of(pid := job.train(1).pid)
        readings_mb = []
        for _ in range(READINGS):
            job.train(MILLION // READINGS)
            readings_mb.append(rss_mb(pid) + rss_mb(witness))
    half_way_mb = readings_mb[READINGS // 2 - 1]
    return half_way_mb - readings_mb[0], readings_mb[-1] - half_way_mb


def _thread_cpu_s(task: Path) -> float:
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def _witness_of(pid: int) -> int:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if str(pid) in words and any("_witness" in word for word in words):
                return process.pid
    raise RuntimeError("the rank has no witness")
