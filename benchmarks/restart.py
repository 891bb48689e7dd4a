"""From the hang of `stallwatch demo restart` until its next step, as the run's page gives it."""

from __future__ import annotations

import json
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from websockets.sync.client import connect

from benchmarks.figures import Figure
from benchmarks.processes import running, serving

TRIALS, HEALTHY_S, LIMIT_S = 3, 5, 180
TARGET_S = 30


def measure(folder: Path) -> Iterator[Figure]:
    trials = [_restart(folder / str(trial)) for trial in range(TRIALS)]
    for what, key in (("finding", "found_at"), ("next step", "next_step_at")):
        times_s = [restart[key] - restart["fault_at"] for restart in trials]
        title, span = (
            f"The demo's hang, to its {what}",
            f"{min(times_s):.1f} to {max(times_s):.1f} s",
        )
        if key == "found_at":
            yield Figure(title, span)
        else:
            yield Figure(title, span, f"{TARGET_S} s", max(times_s) < TARGET_S)


def _restart(home: Path) -> dict[str, float]:
    home.mkdir()
    with serving(home) as server:
        demo = [sys.executable, "-m", "stallwatch", "demo", "restart", "--server", server.url]
        with running(
            demo, home / "demo.log", {"_STALLWATCH_DEMO_HEALTHY_S": str(HEALTHY_S)}
        ) as job:
            if job.wait(LIMIT_S):
                raise RuntimeError(f"the demo failed:\n{(home / 'demo.log').read_text()}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{server.url}/api/v1/runs") as reply:
            [run] = json.load(reply)["runs"]
        address = f"{server.url.replace('http', 'ws')}/api/ui/live/runs/{run['id']}"
        with connect(address, proxy=None) as page:
            [restart] = json.loads(page.recv(LIMIT_S))["restarts"]
    return dict(restart)
