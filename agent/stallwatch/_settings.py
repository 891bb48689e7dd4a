"""The job's side of the configuration, read from ``STALLWATCH_*`` variables."""

from __future__ import annotations

import functools
import math
import os
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from stallwatch._core.addresses import PREFIX, parse_server
from stallwatch._core.wire import ID_PATTERN, clip
from stallwatch._guard import note

Capture = Literal["stacks", "profile", "trace", "native"]
CAPTURES: tuple[Capture, ...] = get_args(Capture)


def parse_run_id(text: str) -> str:
    if not re.match(ID_PATTERN, text):
        raise ValueError("expected up to 100 letters, digits, dots, dashes and underscores")
    return text


def parse_amount(unit: str, text: str | float) -> float:
    try:
        amount = float(text)
    except (TypeError, ValueError):
        amount = math.nan
    if not 0 < amount <= 1e9:
        raise ValueError(f"expected a positive number of {unit}")
    return amount


def parse_on_hang(text: str) -> str:
    if text not in ("report", "kill", "restart"):
        raise ValueError("expected report, kill or restart")
    return text


def parse_memory_lines(text: str) -> str:
    if text not in ("auto", "off"):
        raise ValueError("expected auto or off")
    return text


def parse_output(text: str) -> str:
    if text not in ("on", "off"):
        raise ValueError("expected on or off")
    return text


def parse_relay(text: str) -> str:
    if text not in ("auto", "on", "off"):
        raise ValueError("expected auto, on or off")
    return text


def parse_captures(text: str) -> str:
    words = text.lower().replace(",", " ").split()
    if words != ["none"] and not (words and set(words) <= set(CAPTURES)):
        raise ValueError(f"expected none, or some of {','.join(CAPTURES)}")
    return ",".join(words)


PARSERS: dict[str, Callable[[str], Any]] = {
    "server": parse_server,
    "token": str.strip,
    "ca_file": str,
    "name": clip,
    "project": clip,
    "role": clip,
    "run_id": parse_run_id,
    "stall_after": functools.partial(parse_amount, "seconds"),
    "on_hang": parse_on_hang,
    "on_fault": str,
    "captures": parse_captures,
    "spool_mib": functools.partial(parse_amount, "MiB"),
    "memory_lines": parse_memory_lines,
    "output": parse_output,
    "relay": parse_relay,
}


@dataclass(frozen=True)
class Settings:
    server: str | None = None
    token: str | None = None
    ca_file: str | None = None
    name: str | None = None
    project: str = "default"
    role: str | None = None
    run_id: str | None = None
    stall_after: float | None = None
    on_hang: str = "report"
    spool_mib: float = 128
    memory_lines: str = "auto"
    output: str | None = None  # None is on
    captures: str | None = None  # None allows all
    on_fault: str | None = None
    relay: str | None = None  # None is auto

    @classmethod
    def read(cls, overrides: Mapping[str, object] | None = None) -> Settings:
        """A bad value costs a line on stderr, never the job."""
        values = {}
        for field, parse in PARSERS.items():
            given = (overrides or {}).get(field)
            source = PREFIX + field.upper() if given is None else field
            text = os.environ.get(source) if given is None else str(given)
            if text:
                try:
                    values[field] = parse(text)
                except ValueError as error:
                    if field == "captures":  # whoever sets it wants fewer
                        values[field] = "none"
                        note(f"allowing no captures because of {source}: {error}")
                    elif field == "output":
                        values[field] = "off"
                        note(f"sending no output because of {source}: {error}")
                    else:
                        note(f"ignoring {source}: {error}")
        return cls(**values)

    def allows(self, capture: Capture) -> bool:
        return self.captures is None or capture in self.captures.split(",")

    def as_variables(self) -> dict[str, str]:
        chosen = asdict(self).items()
        return {PREFIX + field.upper(): str(value) for field, value in chosen if value is not None}

    def auth_headers(self) -> dict[str, str]:
        if not self.token:
            return {}
        if not (self.token.isascii() and self.token.isprintable()):
            # The library's own error would quote it.
            raise OSError(f"{PREFIX}TOKEN holds characters that no token has")
        return {"Authorization": f"Bearer {self.token}"}

    def tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise OSError(f"cannot read {PREFIX}CA_FILE: {error.strerror}") from None


def home() -> Path:
    """The folder for everything Stallwatch keeps on this machine."""
    try:
        if chosen := os.environ.get(PREFIX + "HOME"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "stallwatch"
    except RuntimeError:  # a container's user may have no home, which is like an unwritable one
        return Path("/proc/no-home-folder")
