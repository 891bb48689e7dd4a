"""Where a server without `--db` keeps its files. SQLite's WAL is unsafe on a network disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from stallwatch._core.addresses import PREFIX
from stallwatch._guard import note
from stallwatch._mounts import network_mount
from stallwatch._settings import home

_LOCAL_DISK = Path("/var/tmp")
_DATABASE = "stallwatch.db"
_UNSAFE = "{} is on a network disk ({}), where SQLite can lose data"


class LocalServerError(Exception):
    pass


def unwritable(folder: Path, error: OSError) -> LocalServerError:
    return LocalServerError(f"cannot write to {folder}: {error.strerror}; set {PREFIX}HOME")


def _remote_kind(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        table = Path("/proc/self/mounts").read_text(errors="surrogateescape")
        kind = network_mount(os.path.realpath(path), table)
        return None if kind == "9p" else kind  # how sandboxes and WSL pass on a local disk
    return None


def _stand_in() -> Path:
    digest = hashlib.sha256(os.fsencode(home())).hexdigest()[:8]
    return _LOCAL_DISK / f"stallwatch-{os.getuid()}-{digest}"


def data_folder() -> Path:
    """The home folder, or a local stand-in for it."""
    folder = home()
    try:
        if _remote_kind(folder):
            folder = _stand_in()
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise LocalServerError(f"{folder} belongs to another user; set {PREFIX}HOME")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(home(), error) from None
    return folder


def database_file(may_move: bool) -> Path:
    kind, at_home, moved = _remote_kind(home()), home() / _DATABASE, _stand_in() / _DATABASE
    if os.path.exists(moved) and moved.parent.lstat().st_uid == os.getuid():
        if not kind and os.path.exists(at_home):
            note(f"{moved} holds other runs, from when {home()} was on a network disk")
            return at_home
        note(
            f"the database is {moved}, since {home()} {'is' if kind else 'was'} on a network disk. "
            f"It is lost with that folder, as when a container restarts. To keep it, stop the "
            f"server, move {moved}* to a folder on a block volume, and set {PREFIX}HOME to that"
        )
        return moved
    if kind and not may_move:
        raise LocalServerError(
            f"{_UNSAFE.format(home(), kind)}. Use PostgreSQL with --db, or set {PREFIX}HOME to a "
            "folder on a block volume"
        )
    return data_folder() / _DATABASE


def warn_if_remote(database: Path) -> None:
    if kind := _remote_kind(database):
        note(f"{_UNSAFE.format(database, kind)}. Use PostgreSQL, or a block volume")
