"""What a run's ranks printed."""

from __future__ import annotations

import itertools
from typing import Annotated

from fastapi import APIRouter, Query

from stallwatch._core import wire
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.replies import Reply
from stallwatch_server.services import Server
from stallwatch_server.store.output.reading import OutputReader, Selection, Shown

router = APIRouter(prefix="/api/ui")

MAX_LINES = 1000
MAX_MATCHES = 10_000
END_US = 2**53  # later than any line, and still exact in a browser

Count = Annotated[int, Query(ge=0, le=MAX_LINES)]


class OutputLine(Reply):
    at_us: int
    text: str
    is_stderr: bool
    left_out: int
    ranks: list[list[int]]  # the first and last of each unbroken stretch
    alike: int  # further ranks, whose bars differ from this one only in their figures


class Output(Reply):
    lines: list[OutputLine] = []
    has_earlier: bool = False
    has_later: bool = False
    has_removed: bool = False  # the oldest lines, for their age or their size
    matches: int | None = None  # the lines that hold the search, if there is one
    has_more_matches: bool = False  # than were counted


@router.get("/runs/{run_id}/output")
def read_output(
    server: Server,
    run_id: str,
    attempt: int | None = None,
    rank: Annotated[int | None, Query(ge=0, lt=wire.MAX_WORLD_SIZE)] = None,
    search: Annotated[str, Query(max_length=wire.MAX_NAME_CHARS, pattern=r"^[^\x00]*$")] = "",
    at_us: Annotated[int, Query(ge=0, le=END_US)] = END_US,
    before: Count = 200,
    after: Count = 0,
) -> Output:
    """So many lines before a time, and so many from it on. By default, the last ones."""
    with server.database.read() as connection:
        chosen = attempt_or_404(connection, run_or_404(connection, run_id), attempt)
        if chosen is None:
            return Output()
        reader = OutputReader(connection, Selection(chosen.key, rank, search))
        earlier, has_earlier = reader.before(at_us, before)
        later, has_later = reader.starting(at_us, after)
        matches = len(earlier + later)
        if reader.search and (has_earlier or has_later):
            matches = reader.count(MAX_MATCHES + 1)
    return Output(
        matches=min(matches, MAX_MATCHES) if reader.search else None,
        has_more_matches=matches > MAX_MATCHES,
        lines=list(map(_described, earlier + later)),
        has_earlier=has_earlier,
        has_later=has_later,
        has_removed=reader.has_removed,
    )


def _described(line: Shown) -> OutputLine:
    runs = itertools.groupby(enumerate(line.ranks), lambda pair: pair[1] - pair[0])
    stretches = ([rank for _, rank in pairs] for _, pairs in runs)
    ranks = [[stretch[0], stretch[-1]] for stretch in stretches]
    return OutputLine(at_us=line.at_us, ranks=ranks, alike=line.alike, **line.content._asdict())
