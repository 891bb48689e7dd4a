"""The CUDA calls that the agent adds to the training thread in a step, on a stand-in GPU."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.figures import Figure
from benchmarks.processes import STALLWATCH, free_port, running, serving
from support import stand_in_gpus

LAYERS = (20, 200)


def measure(folder: Path) -> Iterator[Figure]:
    usual = []
    with serving(folder) as server:
        for layers in LAYERS:
            bare, watched = (_counts(folder, layers, url) for url in (None, server.url))
            calls, waits = (watched - np.median(bare, axis=0)).T
            usual.append(np.median(calls))
            yield Figure(
                f"Stand-in GPU, a collective in each of {layers} layers: CUDA calls added",
                f"{usual[-1]:.0f} in a step, {np.quantile(calls, 0.95):.0f} in a sampled one, "
                f"and {waits.max():.0f} waits",
                "as many for any number of layers, and no wait",
                bool(usual[-1] <= usual[0] + 2 and not waits.max()),
            )


def _counts(folder: Path, layers: int, url: str | None) -> NDArray[np.int64]:
    report, script = folder / "counts.json", Path(__file__).with_name("calls_job.py")
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    variables = stand_in_gpus.variables_for(1, folder / "gpus") | place
    variables |= {"MASTER_PORT": str(free_port()), "STALLWATCH_SERVER": url or ""}
    command = [*([*STALLWATCH, "run", "--"] if url else []), sys.executable, script, layers, report]
    with running(list(map(str, command)), log := folder / "job.log", variables) as job:
        if job.wait():
            raise RuntimeError(f"the job failed: {log.read_text()}")
    return np.array(json.loads(report.read_text()))
