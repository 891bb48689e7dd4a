"""The shell commands that an empty list of runs offers. They work as they are printed."""

from __future__ import annotations

import shlex
from collections.abc import Collection

# No token can be shown, and one that is typed at a prompt stays out of the shell's history.
ASK_FOR_TOKEN = "$(printf 'Ingest token: ' >&2; head -n 1)"
ASK_UNLESS_SET = f"${{STALLWATCH_TOKEN:-{ASK_FOR_TOKEN}}}"


def variables(token: str | None, projects: Collection[str] | None) -> str:
    """What goes before a job's command, so that a viewer of these projects sees its run."""
    words = [f"STALLWATCH_TOKEN={token}"] if token else []
    if projects and "default" not in projects:
        words.append(f"STALLWATCH_PROJECT={shlex.quote(min(projects))}")
    return "".join(f"{word} " for word in words)


def token_command(database_url: str | None) -> str:
    flags = ["--db", database_url] if database_url else []
    return shlex.join(["stallwatch", "token", "create", "--role", "ingest", *flags])
