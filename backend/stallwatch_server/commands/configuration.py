"""The server's settings and database, for the subcommands that an operator runs."""

from __future__ import annotations

import os
import re
from pathlib import Path

import pydantic

from stallwatch._cli.support import CommandError, data_folder
from stallwatch._core.addresses import PREFIX
from stallwatch_server.settings import Settings
from stallwatch_server.store.database import Database, DatabaseError

DB_HELP = "the database's URL (default: SQLite in the home folder)"


def read_settings(flags: dict[str, object]) -> Settings:
    """An error never quotes the value, which may be a secret."""
    given = {field: value for field, value in flags.items() if value is not None}
    try:
        return Settings(**given)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field, *inside = (f"entry {at + 1}" if isinstance(at, int) else at for at in first["loc"])
        source = "--" + field.replace("_", "-") if field in given else PREFIX + field.upper()
        problem = first["msg"].removeprefix("Value error, ")
        raise CommandError(f"{', '.join([source, *inside])}: {problem}", 2) from None
    except ValueError as error:  # SettingsError, which older versions do not export
        field = re.findall(r'"(\w+)"', str(error))[0]
        raise CommandError(f"{PREFIX}{field.upper()}: expected JSON", 2) from None


def database_url(settings: Settings, may_move: bool = False) -> str:
    """``may_move``: to a disk that is local, and may be wiped. No person has chosen this server."""
    if settings.db is None:
        try:
            return f"sqlite:///{data_folder.database_file(may_move)}"
        except data_folder.LocalServerError as error:
            raise CommandError(str(error)) from None
    if settings.db.startswith("sqlite:///"):
        data_folder.warn_if_remote(Path(settings.db.removeprefix("sqlite:///")))
    return settings.db


def open_database(url: str) -> Database:
    os.umask(0o077)  # runs hold command lines and source code
    try:
        return Database(url)
    except DatabaseError as error:
        raise CommandError(str(error)) from None
