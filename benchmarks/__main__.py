"""Measures what the agent costs a job and what a server bears. Exits with 1 on a missed target."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import output, restart
from benchmarks.agent import (
    calls,
    capture,
    cuda,
    exit_delay,
    footprint,
    memory_lines,
    probes,
    slowdown,
    start_up,
    step_cost,
)
from benchmarks.agent.stage import Stage, open_stage
from benchmarks.figures import HEADER, Figure
from benchmarks.server import (
    charts,
    crowd,
    deletion,
    ingest,
    page,
    run_list,
    stored_run,
    team,
    trimming,
    verdict,
    wide,
)

Row = Callable[[Path], Iterator[Figure]]


def _on_stage(measure: Callable[[Stage], Iterator[Figure]]) -> Row:
    def row(folder: Path) -> Iterator[Figure]:
        with open_stage(folder) as stage:
            yield from measure(stage)

    return row


ROWS: dict[str, Row] = {
    "step": _on_stage(step_cost.measure),
    "probes": _on_stage(probes.measure),
    "slowdown": _on_stage(slowdown.measure),
    "capture": _on_stage(capture.measure),
    "cuda": _on_stage(cuda.measure),
    "calls": calls.measure,
    "memory": memory_lines.measure,
    "footprint": _on_stage(footprint.measure),
    "idle": _on_stage(footprint.measure_slow),
    "start": _on_stage(start_up.measure),
    "exit": exit_delay.measure,
    "output": output.measure,
    "ingest": ingest.measure,
    "direct": ingest.measure_without_relays,
    "wide": wide.measure,
    "page": page.measure,
    "charts": charts.measure,
    "runs": run_list.measure,
    "delete": deletion.measure,
    "trim": trimming.measure,
    "crowd": crowd.measure,
    "restart": restart.measure,
    "verdict": verdict.measure,
    "stored": stored_run.measure,
    "team": team.measure,
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"{', '.join(ROWS)} (default: all)")
    rows = parser.parse_args(arguments).rows or list(ROWS)
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"no row is named {unknown[0]}; choose from {', '.join(ROWS)}")
    print(HEADER, flush=True)
    missed = False
    for row in rows:
        with tempfile.TemporaryDirectory(prefix="stallwatch-bench-") as folder:
            for figure in ROWS[row](Path(folder)):
                print(figure, flush=True)
                missed |= figure.met is False
    print("\nIn brackets: the 95% interval of the median.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
