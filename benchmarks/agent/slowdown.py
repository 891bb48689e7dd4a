"""How much longer a real two-rank DDP job takes, with steps of 100 ms."""

from __future__ import annotations

import random
from collections.abc import Iterator
from statistics import mean

from benchmarks.agent.stage import Stage, Workload
from benchmarks.figures import Estimate, Figure

WORKLOAD = Workload(blocks=8, width=128, device_ms=97, ddp_ranks=2)
PROCESS_SETS, PAIRS_PER_SET = 4, 40
BLOCK_STEPS = 10  # a second, so that each block holds a round of the agent's own work
TARGET_PERCENT = 0.1


def measure(stage: Stage) -> Iterator[Figure]:
    pairs_s = [pair for seed in range(PROCESS_SETS) for pair in _take_turns(stage, seed)]
    slower = Estimate.of([100 * (watched / bare - 1) for bare, watched in pairs_s])
    step_ms = 1000 * mean(bare for bare, _ in pairs_s) / BLOCK_STEPS
    yield Figure(
        f"DDP job with {step_ms:.0f} ms steps: slower by",
        slower.show("%", 2),
        f"under {TARGET_PERCENT}%",
        slower.high < TARGET_PERCENT,
    )


def _take_turns(stage: Stage, seed: int) -> Iterator[tuple[float, float]]:
    with stage.job(WORKLOAD, "none") as bare, stage.job(WORKLOAD, "run") as watched:
        jobs = [bare, watched]
        for job in jobs:
            job.train(BLOCK_STEPS)
        random.Random(seed).shuffle(jobs)
        # Strictly in turn: a job that stood still for two blocks would be examined for a stall.
        for _ in range(PAIRS_PER_SET):
            wall_s = {job: job.train(BLOCK_STEPS).wall_s for job in jobs}
            yield wall_s[bare], wall_s[watched]
