"""The agent on Windows, where it watches nothing, and a script that calls it still runs."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping, Sequence

from stallwatch._guard import note
from stallwatch._monitor.switches import is_disabled

_NEEDS_LINUX = "Stallwatch needs Linux, or WSL on Windows"


class Label(contextlib.nullcontext[None], contextlib.ContextDecorator):
    def __init__(self, name: str, stall_after: float | None) -> None:
        super().__init__()


def is_being_compiled() -> bool:
    return False


def init(overrides: Mapping[str, object]) -> None:
    if not is_disabled():
        note(f"this job is not monitored: {_NEEDS_LINUX}")


def log(values: Mapping[str, object]) -> None:
    pass


def step() -> None:
    pass


def finish() -> None:
    pass


def run_command(words: Sequence[str]) -> int:
    """A shared launch script still starts its job."""
    if list(words[:1]) != ["run"] or "--" not in words[:-1]:
        note(_NEEDS_LINUX)
        return 1
    init({})
    command = words[words.index("--") + 1 :]
    try:
        return subprocess.call(command)
    except OSError as error:
        note(f"cannot start {command[0]}: {error.strerror}")
        return 127
