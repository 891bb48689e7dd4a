"""CPU time that a monitor adds to the training thread, on a step of about a millisecond."""

from __future__ import annotations

import contextlib
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.agent.peer import Peer, install_traceml, traceml_aggregator
from benchmarks.agent.stage import Stage, Workload
from benchmarks.figures import Estimate, Figure

WORKLOAD = Workload(blocks=8, width=128, ddp_ranks=1)
# Two processes that run the same code differ by some microseconds a step, so each set is a sample.
PROCESS_SETS = 5
ROUNDS, BLOCK_STEPS, WARM_UP_STEPS = 40, 64, 256
TARGET_SHARE = 0.15


def measure(stage: Stage) -> Iterator[Figure]:
    venv, sets = install_traceml(stage.folder / "traceml"), []
    for _ in range(PROCESS_SETS):
        with traceml_aggregator(venv) as peer:
            sets.append(_take_turns(stage, peer))
    bare, ours, theirs = (
        Estimate.of([costs_us[name] for costs_us in sets]) for name in ("none", "run", "traceml")
    )
    share = ours.middle / theirs.middle
    yield Figure("Training thread per step, unmonitored", bare.show(" µs", 0))
    yield Figure("added by TraceML", theirs.show(" µs", 1))
    yield Figure(
        "added by Stallwatch",
        f"{ours.show(' µs', 1)}: {share:.2f} of TraceML's",
        f"{TARGET_SHARE} of TraceML's",
        share <= TARGET_SHARE,
    )


def _take_turns(stage: Stage, peer: Peer) -> dict[str, float]:
    """Microseconds a step: the unmonitored job's, and what each monitor adds to that."""
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(stage.job(WORKLOAD, name)) for name in ("none", "run")}
        jobs["traceml"] = stack.enter_context(
            stage.job(WORKLOAD, "traceml", peer.python, peer.variables)
        )
        core = max(os.sched_getaffinity(0))
        for job in jobs.values():
            _pin(job.train(WARM_UP_STEPS).pid, core)
        step_us, order = defaultdict(list), random.Random(0)
        for _ in range(ROUNDS):
            for name in order.sample(list(jobs), len(jobs)):
                step_us[name].append(1e6 * jobs[name].train(BLOCK_STEPS).thread_s / BLOCK_STEPS)
    bare_us = step_us.pop("none")
    added_us = {
        name: median(watched - bare for watched, bare in zip(own_us, bare_us, strict=True))
        for name, own_us in step_us.items()
    }
    return {"none": median(bare_us), **added_us}


def _pin(pid: int, core: int) -> None:
    """All threads: waking gloo's on another core costs the training thread erratic amounts."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})
