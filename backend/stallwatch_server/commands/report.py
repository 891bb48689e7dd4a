"""`stallwatch report`: a run as Markdown, to paste into a bug report."""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import msgspec

from stallwatch import __version__
from stallwatch._core import wire
from stallwatch._core.errors.catalog import BY_CAUSE
from stallwatch._core.findings import SEVERITIES, Finding
from stallwatch._core.redaction import redact_message
from stallwatch._core.stacks import format_threads
from stallwatch._core.wording import duration, numbered
from stallwatch_server.api.replies import Run
from stallwatch_server.commands.client import add_run_arguments, find_run
from stallwatch_server.commands.hours_table import hours_section
from stallwatch_server.commands.markdown import block, table, text
from stallwatch_server.incident_wording import closing_words, is_at_its_end

Json = dict[str, Any]
# GitHub takes 65,536 characters.
_MAX_FINDINGS, _MAX_ROWS, _MAX_STACKS, _MAX_FRAMES = 10, 16, 4, 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def main(arguments: argparse.Namespace) -> int:
    client, found = find_run(arguments)
    run = Run.model_validate(found)
    findings = (client.get(f"/api/v1/runs/{run.id}/findings") or {}).get("findings", [])
    details = client.first_push(f"/api/ui/live/runs/{run.id}")
    if hours := client.get(f"/api/v1/runs/{run.id}/hours"):
        details["hours"] = hours
    if arguments.json:
        print(json.dumps(_as_json(run, findings, details, client.public_url)))
        return 0
    report = "\n\n".join(render(run, findings, details))
    sys.stdout.buffer.write(f"{report}\n".encode())
    return 0


def _as_json(run: Run, findings: list[Json], details: Json, url: str) -> Json:
    return {
        "run": run.model_dump(),
        "url": f"{url}/runs/{run.id}",
        "verdict": details.get("verdict", {}).get("title"),
        "findings": findings,
        "layout": (details.get("layout") or {}).get("summary"),
        "hours": details.get("hours"),
        "setup": details.get("facts"),
        "gpus": [gpu for gpu in details.get("gpus", []) if gpu.get("used")],
        "workers": details.get("workers", []),
    }


def render(run: Run, findings: list[Json], details: Json) -> Iterator[str]:
    yield f"# {text(run.name)}: {run.state.replace('_', ' ')}"
    lasted = duration(max(run.heard_at - run.started_at, 0))
    overview = (run.id, _time(run.started_at), lasted, run.world_size, run.steps)
    yield table(("Run", "Started", "Lasted", "Ranks", "Steps"), [overview])
    if run.tags:
        yield f"Tags: {text(', '.join(run.tags))}."
    if run.note:
        yield f"Note: {text(run.note)}"
    if layout := details.get("layout"):
        yield f"Layout: {text(layout['summary'])}."
    ranked = sorted(
        findings,
        key=lambda f: (not is_at_its_end(_as_finding(f)), -SEVERITIES.index(f["severity"])),
    )
    for finding in ranked[:_MAX_FINDINGS]:
        yield from _finding(finding)
    if len(ranked) > _MAX_FINDINGS:
        yield f"{len(ranked) - _MAX_FINDINGS} lesser findings are left out."
    if not ranked:
        yield "Stallwatch found nothing wrong."
    yield from hours_section(details.get("hours"))
    yield from _setup(details)
    yield f"Made by Stallwatch {__version__}."


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _as_finding(said: Json) -> Finding:
    """The server may be of another version, with fewer fields or more."""
    return Finding(**{f.name: said[f.name] for f in dataclasses.fields(Finding) if f.name in said})


def _finding(finding: Json) -> Iterator[str]:
    yield f"## {text(finding['title'])}"
    label = "/".join(filter(None, (finding["kind"], finding["cause"])))
    closing = closing_words(_as_finding(finding))
    seen = f"{label}, {finding['severity']}; seen {_time(finding['opened_at'])}."
    yield text(f"{seen} {closing or 'Still open'}.")
    if at := finding.get("acknowledged_at"):
        by = f" by {name}" if (name := finding.get("acknowledged_by")) else ""
        yield text(f"Acknowledged{by} at {_time(at)}.")
    if finding["suspects"]:
        columns = ("rank", "replica", "host", "gpu")
        rows = [[suspect[name] for name in columns] for suspect in finding["suspects"]]
        yield _table(("Rank", "Replica", "Host", "GPU"), rows)
    if place := finding["location"]:
        kind = BY_CAUSE.get(finding["cause"])
        yield "Reported, perhaps late, at:" if kind and kind.asynchronous else "At:"
        source = f"\n    {place['source']}" if place.get("source") else ""
        yield block(f"{place['file']}:{place['line']}, in {place['function']}{source}")
    yield f"**What to do.** {text(finding['advice'])}"
    yield from _evidence(dict(finding["evidence"]))


def _evidence(evidence: Json) -> Iterator[str]:
    error, stacks = evidence.pop("error", None), evidence.pop("stacks", [])
    output = evidence.pop("last_output", None)
    evidence.pop("profiles", None)
    plain = []
    for name, value in evidence.items():
        label = name.replace("_", " ")
        if name == "memory_mib_by_part":
            yield table(
                ("Part of the GPU's memory", "MiB"), [(k, _cell(v)) for k, v in value.items()]
            )
        elif value and isinstance(value, list) and all(isinstance(row, dict) for row in value):
            columns = list(dict.fromkeys(column for row in value for column in row))
            yield f"{text(label.capitalize())}:"
            rows = [[_cell(row.get(column)) for column in columns] for row in value]
            yield _table([text(column.replace("_", " ")) for column in columns], rows)
        elif value not in (None, []):
            plain.append((label, _cell(value)))
    if plain:
        yield table(("Evidence", "Value"), plain)
    if error:
        frames = msgspec.convert(error.get("frames", []), list[wire.Frame])[-_MAX_FRAMES:]
        _, _, listing = _listing([wire.Thread("", frames)]).partition("\n")
        traceback = f"Traceback (most recent call last):\n{listing}\n" if frames else ""
        yield block(traceback + ": ".join(filter(None, (error["type"], error["message"]))))
    for group in stacks[:_MAX_STACKS]:
        threads = msgspec.convert(group["threads"], list[wire.Thread])
        shown = ([t for t in threads if t.role != "other"] or threads)[:_MAX_STACKS]
        yield f"Stack of {numbered('rank', group['ranks'])}:"
        yield block(_listing([wire.Thread(t.name, t.frames[-_MAX_FRAMES:]) for t in shown]))
    if output:
        yield "Last output:"
        yield block(output)


def _listing(threads: list[wire.Thread]) -> str:
    return format_threads(redact_message(threads, ()))


def _cell(value: object) -> str | None:
    if isinstance(value, dict) and {"file", "line"} <= value.keys():
        return f"{value['file']}:{value['line']}"
    if isinstance(value, list):
        return wire.clip(", ".join(str(_cell(item)) for item in value))
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, dict):
        return wire.clip(json.dumps(value))
    return None if value is None else str(value)


def _table(header: list[str] | tuple[str, ...], rows: list[list[Any]]) -> str:
    more = f"\n\n{len(rows) - _MAX_ROWS} more are left out." if len(rows) > _MAX_ROWS else ""
    return table(header, rows[:_MAX_ROWS]) + more


def _setup(details: Json) -> Iterator[str]:
    yield "## Set-up"
    if not (facts := details.get("facts")):
        yield "Unknown: no rank reported it." if details else "The server did not give it."
        return
    variables = [f"{name}={shlex.quote(v)}" for name, v in facts.get("variables", {}).items()]
    yield block("\n".join([*variables, shlex.join(facts.get("command", []))]), "sh")
    versions = {**facts.get("versions", {}), "git commit": facts.get("git_commit")}
    yield table(("Part", "Version"), [pair for pair in versions.items() if pair[1]])
    columns = ("host", "index", "name", "memory_total_mib")
    if gpus := [
        [_cell(gpu.get(c)) for c in columns] for gpu in details.get("gpus", []) if gpu.get("used")
    ]:
        yield _table(("Host", "GPU", "Model", "Memory, MiB"), gpus)
    keys = ("rank", "replica", "host", "step", "phase", "condition")
    if len(workers := details.get("workers", [])) > 1:
        header = ["Rank", "Replica", "Host", "Steps", "Last phase", "Condition"]
        rows = [[worker.get(key) for key in keys] for worker in workers]
        if layout := details.get("layout"):
            places = {rank: place["name"] for place in layout["places"] for rank in place["ranks"]}
            header, rows = [*header, "Place"], [[*row, places.get(row[0])] for row in rows]
        yield _table(header, rows)
