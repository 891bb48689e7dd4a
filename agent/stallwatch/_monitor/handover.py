"""Takes the settings of `stallwatch run` to ranks that a launcher starts on other nodes.

Slurm passes on every variable. Open MPI passes on only those that begin with ``OMPI_``, and
DeepSpeed puts a few on a command line, so for these two the settings travel in one variable.
"""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stallwatch._guard import note
from stallwatch._monitor.switches import UNDER_RUN

if TYPE_CHECKING:
    from stallwatch._settings import Settings

PARCEL = "OMPI_STALLWATCH_JOB"  # stallwatch.pth knows this name too
PARCEL_TOKEN = "OMPI_STALLWATCH_TOKEN"  # apart, so that no command line gets it
LAUNCHED_ON = "_STALLWATCH_LAUNCHED_ON"  # the host of `stallwatch run`
LOCAL_SERVER = "_STALLWATCH_LOCAL_SERVER"  # where none was named: its address, and its public one
_TOKEN = "STALLWATCH_TOKEN"
_TOKEN_FILE = "_STALLWATCH_TOKEN_FILE"


def for_open_mpi(environment: Mapping[str, str]) -> dict[str, str]:
    token = {PARCEL_TOKEN: environment[_TOKEN]} if _TOKEN in environment else {}
    return {PARCEL: _pack(environment), **token}


def _pack(environment: Mapping[str, str]) -> str:
    """Base64 survives each launcher's way of quoting."""
    import base64
    import json

    from stallwatch._monitor.identity import GENERATED_RUN_ID, LAUNCHED_AT
    from stallwatch._settings import PARSERS

    names = [f"STALLWATCH_{field.upper()}" for field in (*PARSERS, "home") if field != "token"]
    names += [UNDER_RUN, GENERATED_RUN_ID, LAUNCHED_AT, LAUNCHED_ON, LOCAL_SERVER, _TOKEN_FILE]
    chosen = {name: environment[name] for name in names if name in environment}
    return base64.urlsafe_b64encode(json.dumps(chosen).encode()).decode()


def unpack() -> None:
    """What the node or the launcher has set stays as it is."""
    if UNDER_RUN in os.environ or PARCEL not in os.environ:
        return
    import base64
    import json

    variables = json.loads(base64.urlsafe_b64decode(os.environ[PARCEL]))
    if PARCEL_TOKEN in os.environ:
        variables[_TOKEN] = os.environ[PARCEL_TOKEN]
    elif _TOKEN_FILE in variables:
        # Where the nodes share no home, the server refuses the ranks, and they say why.
        with contextlib.suppress(OSError), open(variables[_TOKEN_FILE]) as file:
            variables[_TOKEN] = file.read()
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def follow_deepspeed(runners: Any) -> None:
    from stallwatch._probes.patching import wrap

    def before_command(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args[0].add_export(PARCEL, _pack({**os.environ, **_token_in_a_file()}))

    for runner in runners.MultiNodeRunner.__subclasses__():
        wrap(runner, "get_cmd", before_command)


def _token_in_a_file() -> dict[str, str]:
    """Any user of a node can read a command line, and DeepSpeed also prints it."""
    import tempfile
    from pathlib import Path

    from stallwatch._settings import home

    if _TOKEN not in os.environ:
        return {}
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(prefix="token-", dir=home())
        atexit.register(Path(path).unlink, missing_ok=True)
        with open(descriptor, "w") as file:
            file.write(os.environ[_TOKEN])
    except OSError:
        return {}
    return {_TOKEN_FILE: path}


def is_on_another_node() -> bool:
    """Than `stallwatch run`, which then cannot tell whether this one reaches the server."""
    here = os.uname().nodename
    return os.environ.get(LAUNCHED_ON, here) != here


def server_from_here(settings: Settings, speaks: bool) -> str | None:
    """Another node's loopback address would lead nowhere, or to some other server."""
    local, _, public = os.environ.get(LOCAL_SERVER, "").partition(" ")
    if not (is_on_another_node() and settings.server == local):
        return settings.server
    if public != local:
        return public
    if speaks:
        note(
            f"the ranks on {os.uname().nodename} are not monitored: no server is named, and only "
            f"{os.environ[LAUNCHED_ON]} can reach its local one. Your job goes on. Start one with "
            "`stallwatch serve --host 0.0.0.0`, and set STALLWATCH_SERVER and STALLWATCH_TOKEN"
        )
    return None
