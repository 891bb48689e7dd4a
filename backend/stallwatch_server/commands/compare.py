"""`stallwatch compare`: what changed between two runs, in a terminal."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import urlencode

from pydantic import ValidationError
from rich.console import Console, RenderableType
from rich.table import Table

from stallwatch._cli.support import CommandError
from stallwatch_server.api.compare.replies import Comparison, Measure
from stallwatch_server.commands.client import add_server_argument, find_runs
from stallwatch_server.commands.terminal import plain

_PIPE_COLUMNS = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's id, its name, or the address of its page")
    parser.add_argument("b", metavar="B", help="the run to compare with it")
    add_server_argument(parser)
    for letter in "ab":
        text = f"the attempt of {letter.upper()} to use (default: the latest that got going)"
        parser.add_argument(f"--attempt-{letter}", metavar="N", type=int, help=text)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def main(arguments: argparse.Namespace) -> int:
    client, (a, b) = find_runs(arguments.server, [arguments.a, arguments.b])
    attempts = {"attempt_a": arguments.attempt_a, "attempt_b": arguments.attempt_b}
    chosen = {name: number for name, number in attempts.items() if number is not None}
    query = {"a": a["id"], "b": b["id"], **chosen}
    if (reply := client.get("/api/ui/compare", **query)) is None:
        reason = (
            "has no such attempt; they count from 0" if chosen else "is too old to compare runs"
        )
        raise CommandError(f"{client.url} {reason}")
    try:
        comparison = Comparison.model_validate(reply)
    except ValidationError:
        raise CommandError(f"{client.url} is a much newer server; upgrade this command") from None
    if arguments.json:
        print(comparison.model_dump_json())
        return 0
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    for part in _parts(comparison):
        console.print(part, soft_wrap=not isinstance(part, Table))
    console.print(plain(f"{client.public_url}/compare?{urlencode(query)}", "dim"), soft_wrap=True)
    return 0


def _parts(comparison: Comparison) -> Iterator[RenderableType]:
    sides = {"A": comparison.a, "B": comparison.b}
    for letter, side in sides.items():
        run = side.run
        yield plain(f"{letter}: {run.name} ({run.id}, {run.state.replace('_', ' ')})", "bold")
        yield plain(f"   {side.basis}")
    yield ""
    yield plain(comparison.speed.title, "bold")
    yield from map(plain, comparison.speed.notes)
    yield ""
    yield _measures("Speed", comparison.measures)
    yield ""
    if comparison.losses:
        yield _measures("Mean loss", comparison.losses)
    else:
        yield plain("Neither run has reported a loss.")
    yield ""
    if rows := [(one.section, one.name, one.a, one.b) for one in comparison.differences]:
        yield _table(("What differs", "", "A", "B"), rows, numbers=False)
    yield plain(comparison.setup_note, "dim")


def _measures(title: str, measures: Iterable[Measure]) -> Table:
    rows = [(one.name, one.a, one.b, one.change or "") for one in measures]
    return _table((title, "A", "B", "Change"), rows, numbers=True)


def _table(header: Sequence[str], rows: Iterable[Sequence[str | None]], numbers: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    for at, name in enumerate(header):
        table.add_column(name, justify="right" if numbers and at else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain("-" if cell is None else cell) for cell in row))
    return table
