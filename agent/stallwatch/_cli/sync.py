"""`stallwatch sync`: upload the spool."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import shlex
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from stallwatch import _local_server as local_server
from stallwatch._cli.support import CommandError, flag_type
from stallwatch._core import wire
from stallwatch._core.addresses import PREFIX, is_loopback, parse_server
from stallwatch._link.connection import FAILURES, RefusedError, open_connection, receive
from stallwatch._settings import Settings
from stallwatch._spool.recordings import Recording, find_runs
from stallwatch._spool.replay import replay
from stallwatch._spool.spool import spool_folder

ANSWER_LIMIT_S = 120
ABANDONED_AFTER_S = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="FOLDER",
        help="spool folders; name those of all nodes together (default: this home's)",
    )
    parser.add_argument(
        "--server",
        metavar="URL",
        type=flag_type(parse_server),
        help="where to upload (default: the local server, started if need be)",
    )
    parser.add_argument("--keep", action="store_true", help="keep the files after uploading them")


def main(arguments: argparse.Namespace) -> int:
    settings = Settings.read({"server": arguments.server})
    for folder in arguments.folders:
        if not folder.is_dir():
            raise CommandError(f"{folder} is not a folder")
    problems: list[str] = []

    def complain(subject: object, text: str) -> None:
        problems.append(text)
        print(f"stallwatch: {_printable(f'{subject}: {text}')}", file=sys.stderr)

    folders = arguments.folders or [spool_folder()]
    runs = find_runs(folders, complain)
    if not runs:
        print(f"Nothing to upload in {', '.join(map(str, folders))}")
    for run_id, run in runs.items():
        name = f"{_printable(run[0].identity.name)} ({run_id})"
        if settings.server is None and (meant := _remote_server(run)):
            # The token is never sent to an address that only a file names.
            complain(name, f"it was meant for another server; add --server {shlex.quote(meant)}")
            continue
        server = settings.server or _local_server()
        try:
            uploaded = _upload_unless_deleted(run, name, server, settings)
        except RefusedError as error:
            complain(name, f"cannot upload to {server} ({error}); its files are kept")
            continue
        except FAILURES as error:
            raise CommandError(f"cannot upload to {server} ({error}); nothing is lost") from None
        if len(uploaded) < len(run):
            what = f"an earlier job of {name}" if uploaded else name
            print(f"Left out {what}: it was deleted on {server}")
        if uploaded:
            print(f"Uploaded {name}: {local_server.public_url(server)}/runs/{run_id}")
            _note_absent_ranks(uploaded)
        if not arguments.keep:
            for recording in run:
                _remove(recording)
    return 1 if problems else 0


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _remote_server(run: list[Recording]) -> str | None:
    for server in filter(None, (recording.server for recording in run)):
        with contextlib.suppress(ValueError):
            if not is_loopback(urlsplit(server).hostname or ""):
                return server
    return None


def _local_server() -> str:
    is_installed = importlib.util.find_spec("stallwatch_server") is not None
    if is_installed and (server := local_server.find_or_start()):
        return server
    raise CommandError(f"name a server, with --server or {PREFIX}SERVER")


def _upload_unless_deleted(
    run: list[Recording], name: str, server: str, settings: Settings
) -> list[Recording]:
    """Returns what it uploaded. A job that was launched after a deletion may share the id."""
    while run:
        try:
            _upload(run, name, server, settings)
            break
        except RefusedError as error:
            if error.deleted_ago_s is None:
                raise
            deleted_at = time.time() - error.deleted_ago_s
            later = [r for r in run if r.launched_at > deleted_at]
            run = later if len(later) < len(run) else []
    return run


def _upload(run: list[Recording], name: str, server: str, settings: Settings) -> None:
    progress = _Progress(name, sum(recording.batches for recording in run))
    with open_connection(server, settings) as connection, contextlib.closing(progress):
        for message in replay(run):
            connection.send(wire.encode(message))
            receive(connection, wire.Ack, ANSWER_LIMIT_S)
            progress.advance(sum(len(part.batches) for part in message.parts))


class _Progress:
    """One line that is rewritten on a terminal; in a log, a line for every quarter."""

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total = name, max(total, 1)
        self._done = self._shown_percent = 0
        self._in_place = sys.stderr.isatty()

    def advance(self, count: int) -> None:
        self._done += count
        percent = min(100 * self._done // self._total, 100)
        if self._in_place:
            print(f"\r{self._name}: {percent}%", end="", file=sys.stderr, flush=True)
        elif percent // 25 > self._shown_percent // 25:
            print(f"{self._name}: {percent}%", file=sys.stderr)
        self._shown_percent = percent

    def close(self) -> None:
        if self._in_place:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _note_absent_ranks(run: list[Recording]) -> None:
    ranks = {r.identity.rank for r in run if r.hello.role == "rank"}
    world_size = max(recording.identity.world_size for recording in run)
    if 0 < len(ranks) < world_size:
        print(
            f"  These folders hold {len(ranks)} of its {world_size} ranks. If the others could "
            "not reach the server either, upload their nodes' folders too."
        )


def _remove(recording: Recording) -> None:
    """Except what was not uploaded whole, and what a running job may be about to add to."""
    own = [path for path in recording.files if path.stem.isdecimal()]
    for path, size in recording.files.items():
        with contextlib.suppress(OSError):
            status = path.stat()
            is_idle = recording.has_ended or time.time() - status.st_mtime > ABANDONED_AFTER_S
            is_whole = status.st_size == size and path not in recording.damaged
            if is_whole and (is_idle or path in own[:-1]):
                path.unlink()
                path.parent.rmdir()
                if path.parent.parent.name == recording.hello.identity.run_id:
                    path.parent.parent.rmdir()
