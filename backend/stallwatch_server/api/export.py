"""Every step of a run as CSV, streamed a block at a time."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from stallwatch._core.columns import Column, SeriesKind
from stallwatch._core.lanes import WorkerLane
from stallwatch_server.api.lookup import NO_SUCH_RUN, run_or_404
from stallwatch_server.services import Server
from stallwatch_server.store.database import Database
from stallwatch_server.store.records.runs import Attempt, attempts_of
from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.series.charts import in_order, next_rows
from stallwatch_server.store.series.packing import TIME_COLUMN

router = APIRouter(prefix="/api/v1")

# Programs may read these by position: add at the end only.
COLUMNS: list[Column] = [
    "time",
    "step_ms",
    "data_ms",
    "forward_ms",
    "backward_ms",
    "wait_ms",
    "optimizer_ms",
    "eval_ms",
    "other_ms",
    "scatter_ms",
    "replicate_ms",
    "gather_ms",
    "gc_ms",
    "batch_size",
    "input_elements",
    "micro_batches",
    "skipped_steps",
    "replicas_used",
    "device",
    "device_clock",
    "stage_wait_ms",
    "tensor_wait_ms",
    "expert_wait_ms",
    "routed_elements",
    "tokens",
    "checkpoint_ms",
    "unsplit_ms",
]
_KINDS: tuple[SeriesKind, ...] = ("steps", "replicas")
Block = Iterable[Sequence[object]]


@router.get("/runs/{run_id}/steps.csv", response_class=StreamingResponse, responses=NO_SUCH_RUN)
def export_steps(server: Server, run_id: str) -> StreamingResponse:
    """A row for each worker and step. An empty cell is unknown or does not apply."""
    return download(server.database, run_id, "steps", _blocks)


def download(
    database: Database,
    run_id: str,
    name: str,
    blocks: Callable[[Database, list[Attempt]], Iterator[Block]],
) -> StreamingResponse:
    with database.read() as connection:
        run = run_or_404(connection, run_id)
        attempts = attempts_of(connection, run.key)
    return StreamingResponse(
        map(_as_csv, blocks(database, attempts)),
        media_type="text/csv",
        headers={"Content-Disposition": f'attachment; filename="{run.id}-{name}.csv"'},
    )


def _blocks(database: Database, attempts: list[Attempt]) -> Iterator[Block]:
    yield [["attempt", "rank", "replica", "step", *COLUMNS]]
    for attempt in attempts:
        for kind in _KINDS:
            from_step = 0
            while True:
                # A connection for each block: a slow download must not hold one.
                with database.read() as connection:
                    source = find_series(connection, attempt.key, kind)
                    block = source and next_rows(connection, source, [*COLUMNS], from_step)
                if source is None or not block:
                    break
                rows, from_step = block
                yield sorted(
                    (
                        [attempt.number, *worker, step, *map(_cell, COLUMNS, values)]
                        for step, lane, values in in_order(rows, source)
                        # Only numbers reach a cell, so a spreadsheet finds no formula to run.
                        if (worker := WorkerLane.parse(lane))
                    ),
                    key=lambda row: (row[3], row[1], row[2] or 0),
                )


def _cell(column: str, value: float) -> str:
    if not math.isfinite(value):
        return ""
    return f"{value:.3f}" if column == TIME_COLUMN else f"{value:.4f}".rstrip("0").rstrip(".")


def _as_csv(rows: Block) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()
