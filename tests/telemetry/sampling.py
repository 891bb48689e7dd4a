"""Runs the telemetry alone, as a rank would, and prints all that it has seen as lines of JSON.

pynvml loads one driver for good, so each test needs a process. Lines on stdin are run as Python.
"""

import os
import sys
import threading
import time

import msgspec

from stallwatch._rows import Rows
from stallwatch._secrets import redacted
from stallwatch._telemetry import telemetry
from stallwatch._telemetry.poller import Poller

telemetry.Poller = lambda: Poller(interval_s=0.1)
rows = Rows()
watcher = telemetry.Telemetry(rows, os.environ["TEST_RUN"], 0)


def report():
    series = {}
    while True:
        watcher.sample_allocator()
        # The reports first: a row is then never missing for something that they mention.
        reports = {"facts": redacted(watcher.facts()), "gpus": watcher.gpus}
        for table in rows.take(0, 0)[0]:
            lane = series.setdefault(table.kind, {}).setdefault(table.lane, {"rows": 0})
            latest = {name: values[-1] for name, values in table.columns.items()}
            lane["latest"] = {name: value for name, value in latest.items() if value is not None}
            lane["ever"] = sorted({*lane.get("ever", ()), *table.columns})
            lane["rows"] += len(table.at_s)
        threads = sum(thread.name.startswith("stallwatch-") for thread in threading.enumerate())
        seen = {**reports, "threads": threads, **series}
        print(msgspec.json.encode(seen).decode(), flush=True)
        time.sleep(0.05)


threading.Thread(target=report, daemon=True).start()
for line in sys.stdin:
    exec(line)
os._exit(0)
