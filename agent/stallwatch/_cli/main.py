"""Picks the subcommand and loads only its module, so that `run` never pays for the server."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Sequence

from stallwatch import __version__

# Each module has add_arguments(parser) and main(arguments) -> exit code.
COMMANDS = {
    "run": ("stallwatch._cli.run", "monitor a command, with no change to its code"),
    "serve": ("stallwatch_server.commands.serve", "start the server and its dashboard"),
    "demo": ("stallwatch_server.commands.demo", "watch a real job go wrong"),
    "status": ("stallwatch_server.commands.status", "show the runs' verdicts in the terminal"),
    "report": ("stallwatch_server.commands.report", "print a run as Markdown for a bug report"),
    "compare": ("stallwatch_server.commands.compare", "show what changed between two runs"),
    "trace": ("stallwatch_server.commands.trace", "record a few steps with torch's profiler"),
    "sync": ("stallwatch._cli.sync", "upload what jobs could not send to a server"),
    "explain": ("stallwatch._cli.explain", "diagnose the log of a job that was not monitored"),
    "attach": ("stallwatch._cli.attach", "diagnose a running job that is not monitored"),
    "doctor": ("stallwatch._cli.doctor", "check this machine before a job"),
    "token": ("stallwatch_server.commands.token", "create, list and revoke access tokens"),
    "alert-test": ("stallwatch_server.commands.alert_test", "send a sample alert"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if sys.platform == "win32":
        from stallwatch._windows import run_command

        return run_command(words)
    from stallwatch._cli.support import CommandError  # not on Windows, which lacks its imports

    if isinstance(sys.stdout, io.TextIOWrapper):  # names and source lines may hold any character
        sys.stdout.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(
        prog="stallwatch", description="A live monitor for multi-GPU PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"stallwatch {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    try:
        for name, (module_name, summary) in COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:
                if importlib.util.find_spec(module_name.partition(".")[0]) is None:
                    raise CommandError(
                        f"`{name}` needs the full package, and this is the agent alone: "
                        "pip install . (from a Stallwatch checkout)"
                    )
                module = importlib.import_module(module_name)
                module.add_arguments(subparser)
                subparser.set_defaults(main=module.main)
        arguments = parser.parse_args(words)
        return int(arguments.main(arguments))
    except CommandError as error:
        print(f"stallwatch: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `stallwatch ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
