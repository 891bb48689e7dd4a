"""Servers under a fleet that trains, and then hangs."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import Server, cpu_s, peak_rss_mb, serving
from benchmarks.server.fleet import Fleet, Shape, fleet_of
from benchmarks.server.traffic import GPUS_PER_HOST, STUCK_AT

WARM_UP_S, MEASURED_S = 40, 60  # by then, every rule has the data that it needs
CULPRIT, HANG_LIMIT_S = 777, 120
TARGET_DELAY_S, TARGET_HANG_S = 1.0, 15

Alerts = queue.Queue[tuple[float, dict[str, Any]]]  # each with the time at which it came


@dataclass(frozen=True)
class Load:
    percent: float  # of a core, all servers together
    peak_mb: float  # of the largest server
    delay_s: float  # the 99th percentile of acknowledgements

    def __str__(self) -> str:
        return f"{self.percent:.0f}% of a core, {self.peak_mb:.0f} MB, p99 {self.delay_s:.2f} s"


@dataclass(frozen=True)
class Trial:
    shape: Shape
    servers: Sequence[Server]
    fleet: Fleet
    alerts: Alerts

    def bear(self, measured_s: float = MEASURED_S, warm_up_s: float = WARM_UP_S) -> Load:
        time.sleep(warm_up_s)
        self.fleet.delays_s()
        before_s = sum(cpu_s(server.pid) for server in self.servers)
        time.sleep(measured_s)
        used_s = sum(cpu_s(server.pid) for server in self.servers) - before_s
        delay_s = float(np.quantile(self.fleet.delays_s(), 0.99))
        if not self.alerts.empty():
            raise RuntimeError(f"a healthy run raised an alarm: {self.alerts.get()}")
        return Load(100 * used_s / measured_s, self.peak_mb(), delay_s)

    def peak_mb(self) -> float:
        return max(peak_rss_mb(server.pid) for server in self.servers)

    def hang_to_webhook_s(self) -> float:
        """From the moment one rank sticks in backward until the webhook names it and its line."""
        culprit = CULPRIT % self.shape.ranks
        onset = self.fleet.hang(culprit)
        at, alert = self.alerts.get(timeout=HANG_LIMIT_S)
        finding = alert.get("finding") or {}
        suspects = [(s["rank"], s["host"]) for s in finding.get("suspects", ())]
        expected = (
            0 if self.shape.links == "runs" else culprit,
            f"node-{culprit // GPUS_PER_HOST}",
        )
        if suspects != [expected] or finding["location"]["line"] != STUCK_AT.line:
            raise RuntimeError(f"the webhook did not name the culprit and its line: {alert}")
        return at - onset


@contextlib.contextmanager
def trial(home: Path, shape: Shape, servers: int = 1, **variables: str) -> Iterator[Trial]:
    home.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        hook, alerts = stack.enter_context(_webhook())
        variables |= {"STALLWATCH_WEBHOOK": hook, "STALLWATCH_WEBHOOK_SECRET": "bench"}
        started = [stack.enter_context(serving(home, **variables)) for _ in range(servers)]
        fleet = stack.enter_context(fleet_of(shape, [server.url for server in started]))
        yield Trial(shape, started, fleet, alerts)


@contextlib.contextmanager
def _webhook() -> Iterator[tuple[str, Alerts]]:
    alerts = Alerts()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "server" not in alert:  # it may well say that it is behind
                alerts.put((time.monotonic(), alert))
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}", alerts
        finally:
            receiver.shutdown()
