"""From the moment one of many ranks sticks in backward until the webhook names it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from benchmarks.processes import serving
from benchmarks.server.fleet import fleet_of
from benchmarks.server.ingest import RANKS
from benchmarks.server.traffic import STUCK_AT

TRIALS, TRAINING_S, LIMIT_S = 3, 10, 120
CULPRIT = 777
TARGET_S = 15


def measure(folder: Path) -> Iterator[Figure]:
    times_s = [time_to_webhook_s(folder / str(trial), RANKS, TRAINING_S) for trial in range(TRIALS)]
    yield Figure(
        f"A hang among {RANKS:,} ranks, onset to webhook",
        f"{min(times_s):.1f} to {max(times_s):.1f} s",
        f"{TARGET_S} s",
        max(times_s) <= TARGET_S,
    )


def time_to_webhook_s(home: Path, ranks: int, training_s: float, apart: bool = False) -> float:
    culprit = CULPRIT % ranks
    received: list[dict[str, Any]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "server" not in alert:  # it may well say that it is behind
                received.append(alert)
            self.send_response_only(204)
            self.end_headers()

    home.mkdir()
    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.timeout = 1
        hook = f"http://127.0.0.1:{receiver.server_port}"
        with (
            serving(home, STALLWATCH_WEBHOOK=hook, STALLWATCH_WEBHOOK_SECRET="bench") as server,
            fleet_of(ranks, [server.url], apart) as fleet,
        ):
            time.sleep(training_s)
            onset = fleet.hang(culprit)
            while not received and time.monotonic() - onset < LIMIT_S:
                receiver.handle_request()
            took_s = time.monotonic() - onset
    named = [
        ([suspect["rank"] for suspect in finding["suspects"]], finding["location"]["line"])
        for finding in (alert["finding"] for alert in received)
    ]
    if named != [([0 if apart else culprit], STUCK_AT.line)]:
        raise RuntimeError(f"the webhook did not name the culprit and its line: {received}")
    return took_s
