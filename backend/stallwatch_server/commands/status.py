"""`stallwatch status`: the dashboard's verdicts, in a terminal."""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import ValidationError
from rich.console import Console
from rich.live import Live
from rich.text import Text

from stallwatch._cli.support import CommandError, flag_type
from stallwatch._core.findings import Finding
from stallwatch._core.wording import duration
from stallwatch_server import first_job
from stallwatch_server.api.replies import RunList, RunRow, Training
from stallwatch_server.commands.client import Client, add_server_argument
from stallwatch_server.commands.terminal import plain
from stallwatch_server.run_states import LIVE

WATCH_INTERVAL_S = 1.0
MAX_LIMIT = 200
_STYLES = {"critical": "bold red", "warning": "bold yellow", "good": "green"}
_RUN_KEYS = {
    "id", "name", "project", "owner", "tags", "note", "state", "world_size", "layout", "steps",
    "findings",
}  # fmt: skip


def _parse_limit(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_LIMIT):
        raise ValueError(f"needs a whole number from 1 to {MAX_LIMIT}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="only runs with these in name, tags or project",
    )
    add_server_argument(parser)
    parser.add_argument(
        "--limit", metavar="N", type=flag_type(_parse_limit), default=10, help="runs to show (10)"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")


def main(arguments: argparse.Namespace) -> int:
    client, console = Client(arguments.server), Console(highlight=False)

    def load() -> RunList:
        search = " ".join(arguments.words)[:200]
        try:
            reply = client.get("/api/ui/runs", search=search, page_size=arguments.limit)
            return RunList.model_validate(reply)
        except ValidationError:
            raise CommandError(
                f"{client.url} is not a Stallwatch server, or a much newer one"
            ) from None

    def show(listing: RunList) -> None:
        if arguments.json:
            print(json.dumps(_as_json(listing, client.public_url)), flush=True)
        else:
            console.print(_as_text(listing, client), soft_wrap=True)

    listing = load()
    if not arguments.watch:
        show(listing)
    elif console.is_terminal and not arguments.json:
        with Live(console=console, auto_refresh=False) as live:
            for news in _watch(listing, load):
                view = _error(news) if isinstance(news, str) else _as_text(news, client)
                live.update(view, refresh=True)
    else:
        # In a pipe or a log, only a change is worth more lines.
        shown: object = None
        for news in _watch(listing, load):
            gist = news if isinstance(news, str) else _gist(news)
            if gist != shown and isinstance(news, str):
                print(_error(news), file=sys.stderr)
            elif gist != shown and isinstance(news, RunList):
                show(news)
            shown = gist
    return 0


def _watch(first: RunList, load: Callable[[], RunList]) -> Iterator[RunList | str]:
    """A listing every second, or why there is none: a server that restarts ends no watch."""
    yield first
    while True:
        time.sleep(WATCH_INTERVAL_S)
        try:
            yield load()
        except CommandError as error:
            yield str(error)


def _gist(listing: RunList) -> object:
    def gist(run: RunRow) -> object:
        findings = [(finding.id, finding.acknowledged_at) for finding in run.findings]
        return run.id, run.state, run.verdict.tone, run.verdict.is_paused, findings

    return listing.behind is None, list(map(gist, listing.runs))


def _as_json(listing: RunList, url: str) -> dict[str, Any]:
    runs = [
        run.model_dump(include=_RUN_KEYS)
        | {"verdict": run.verdict.title, "url": f"{url}/runs/{run.id}"}
        for run in listing.runs
    ]
    return {"runs": runs, **({"behind": listing.behind} if listing.behind else {})}


def _error(reason: str) -> Text:
    return plain(f"stallwatch: {reason}; trying again", "yellow")


def _as_text(listing: RunList, client: Client) -> Text:
    runs, url = listing.runs, client.public_url
    if not runs and listing.counts["all"]:
        return Text("No run matches.")
    if not runs:
        return plain(f"No runs yet. Start one with: {_first_command(client)}")
    parts = [Text("\n  ").join([_headline(run, listing.now), *_details(run, url)]) for run in runs]
    if more := listing.matches - len(runs):
        parts.append(Text(f"{more} more; see --limit", "dim"))
    if listing.behind:
        parts.insert(0, plain(listing.behind, _STYLES["warning"]))
    return Text("\n\n").join(parts)


def _first_command(client: Client) -> str:
    viewer: dict[str, Any] = {}
    with contextlib.suppress(CommandError):
        viewer = client.get("/api/ui/viewer") or {}
    needs_other_token = viewer.get("role") == "viewer"
    prefix = first_job.variables(
        first_job.ASK_FOR_TOKEN if needs_other_token else None, viewer.get("projects")
    )
    server = f" --server {shlex.quote(client.url)}" if client.is_named else ""
    return f"{prefix}stallwatch run{server} -- python train.py"


def _headline(run: RunRow, now: float) -> Text:
    ranks = run.world_size
    facts = [run.project, f"{ranks} rank{'' if ranks == 1 else 's'}", f"step {run.steps}"]
    if run.state == "running" and run.steps_per_s:
        facts.append(f"{run.steps_per_s:.3g} steps/s")
    if run.state not in LIVE:
        facts.append(f"last heard {duration(max(now - run.heard_at, 0))} ago")
    word = "paused" if run.verdict.is_paused else run.state.replace("_", " ")
    state = plain(word.upper(), _STYLES.get(run.verdict.tone, ""))
    return Text("  ").join([state, plain(run.name, "bold"), plain(", ".join(facts), "dim")])


def _training(training: Training) -> Iterator[str]:
    if progress := training.progress:
        told = ", ".join(filter(None, [progress.summary, progress.left]))
        yield f"Progress: {told} ({progress.basis})"
    figures = [str(training.loss)] if training.loss else []
    if training.tokens_per_s:
        figures.append(f"{training.tokens_per_s:,.0f} tokens/s")
    if figures:
        yield f"Latest: {', '.join(figures)}"


def _by(finding: Finding) -> str:
    return f" by {finding.acknowledged_by}" if finding.acknowledged_by else ""


def _details(run: RunRow, url: str) -> Iterator[Text]:
    verdict = run.verdict
    yield plain(verdict.title, _STYLES.get(verdict.tone, ""))
    if verdict.advice:
        yield plain(verdict.advice)
    for finding in sorted(run.findings, key=lambda one: one.id != verdict.finding_id):
        if finding.id != verdict.finding_id:
            noted = f" (acknowledged{_by(finding)})" if finding.acknowledged_at else ""
            yield plain(f"{finding.severity}: {finding.title}{noted}")
            continue
        if finding.closing:
            yield plain(finding.closing + (f". Cost: {finding.cost}." if finding.cost else "."))
        if place := finding.location:
            yield plain(f"at {place.file}:{place.line} in {place.function}")
            if place.source:
                yield plain(f"  {place.source}", "bold")
        yield plain(finding.advice)
        if finding.acknowledged_at:
            yield plain(f"Acknowledged{_by(finding)}")
    yield from map(plain, _training(run.training))
    if run.tags:
        yield plain(f"Tags: {', '.join(run.tags)}", "dim")
    if run.note:
        yield plain(f"Note: {run.note}", "dim")
    if run.layout:
        yield plain(f"Layout: {run.layout}", "dim")
    if run.simulated:
        yield Text("Its GPU readings are simulated.", "dim")
    yield plain(f"{url}/runs/{run.id}", "dim")
