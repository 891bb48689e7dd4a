"""Where the cost of a step goes, by samples of the training thread in the job of the `step` row."""

from __future__ import annotations

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.agent.stage import Stage
from benchmarks.agent.step_cost import WARM_UP_STEPS, WORKLOAD
from benchmarks.figures import Figure

SAMPLED_S, SAMPLES_PER_S, SHOWN = 30, 500, 8
_OWN_FRAME = re.compile(r"\(stallwatch/([^;]+):\d+\)$")


def measure(stage: Stage) -> Iterator[Figure]:
    output, spy = stage.folder / "samples.txt", Path(sys.executable).with_name("py-spy")
    with stage.job(WORKLOAD, "run") as job:
        options = {"pid": job.train(WARM_UP_STEPS).pid, "output": output, "format": "raw"}
        options |= {"duration": SAMPLED_S, "rate": SAMPLES_PER_S}
        command = [str(spy), "record", "--nonblocking", *(f"--{k}={v}" for k, v in options.items())]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampling:
            while sampling.poll() is None:
                job.train(WARM_UP_STEPS)
    samples: Counter[str] = Counter()
    for line in output.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if "train.py:" in stack:
            samples[own[1] if (own := _OWN_FRAME.search(stack)) else ""] += int(count)
    of_job = samples.pop("")
    yield Figure("The agent's code, against the job's own time", f"{samples.total() / of_job:.1%}")
    for module, own_samples in samples.most_common(SHOWN):
        yield Figure(f"of that in {module}", f"{own_samples / samples.total():.0%}")
