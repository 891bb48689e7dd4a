"""`stallwatch token`. It works on the database itself, so it needs no token and no server."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time

import sqlalchemy as sa
from rich.console import Console
from rich.table import Table

from stallwatch._cli.support import CommandError, flag_type
from stallwatch._core.wire import MAX_NAME_CHARS
from stallwatch_server.commands.configuration import (
    DB_HELP,
    database_url,
    open_database,
    read_settings,
)
from stallwatch_server.store.database import Database, reason_of
from stallwatch_server.store.team import tokens


def _name(text: str) -> str:
    if not (0 < len(text) <= MAX_NAME_CHARS and text.isprintable()):
        raise ValueError(f"expected 1 to {MAX_NAME_CHARS} printable characters")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    create = actions.add_parser("create", help="make a token, and print it this once")
    create.add_argument(
        "--role",
        choices=tokens.ROLES,
        required=True,
        help="ingest sends data, viewer reads, admin does everything",
    )
    create.add_argument(
        "--name",
        type=flag_type(_name),
        help="whom or what it is for; a viewer may acknowledge and mute the runs of this user",
    )
    create.add_argument(
        "--project",
        action="append",
        type=flag_type(_name),
        help="bind it to this project; may be repeated (default: all)",
    )
    show = actions.add_parser("list", help="show the tokens in force, without their secrets")
    revoke = actions.add_parser("revoke", help="withdraw a token, and end its connections")
    revoke.add_argument("which", metavar="ID", help="its id or its name, as `list` shows them")
    for action, function in ((create, _create), (show, _list), (revoke, _revoke)):
        action.add_argument("--db", help=DB_HELP)
        action.set_defaults(action=function)


def main(arguments: argparse.Namespace) -> int:
    url = database_url(read_settings({"db": arguments.db}))
    with contextlib.closing(open_database(url)) as database:
        try:
            arguments.action(database, arguments)
        except sa.exc.SQLAlchemyError as error:
            raise CommandError(f"the database {database} failed: {reason_of(error)}") from None
    return 0


def _create(database: Database, arguments: argparse.Namespace) -> None:
    name = arguments.name or arguments.role
    with database.write() as connection:
        key, secret = tokens.create(
            connection, name, arguments.role, arguments.project, time.time()
        )
    print(f"Made token {key} in {database}. It is shown only this once:", file=sys.stderr)
    print(secret)


def _list(database: Database, arguments: argparse.Namespace) -> None:
    table = Table("ID", "NAME", "ROLE", "PROJECTS", "CREATED", box=None, pad_edge=False)
    with database.read() as connection:
        for token in tokens.in_force(connection):
            projects = "(all)" if token.projects is None else ", ".join(sorted(token.projects))
            created = time.strftime("%Y-%m-%d %H:%M", time.localtime(token.created_at))
            table.add_row(str(token.key), token.name, token.role, projects, created)
    # Names are people's own text, and a script may read this: nothing is restyled or cut.
    Console(markup=False, emoji=False, highlight=False, width=sys.maxsize).print(table)


def _revoke(database: Database, arguments: argparse.Namespace) -> None:
    with database.write() as connection:
        known = tokens.in_force(connection)
        meant = [token for token in known if str(token.key) == arguments.which]
        meant = meant or [token for token in known if token.name == arguments.which]
        if not meant:  # not quoted: it may be the secret itself
            raise CommandError("no token has that id or name; see `stallwatch token list`")
        if len(meant) > 1:
            raise CommandError(
                "several tokens have that name; give an id from `stallwatch token list`"
            )
        cut_off = tokens.revoke(connection, meant[0].key, time.time())
    print(f"Revoked token {meant[0].key} ({meant[0].name})")
    if cut_off:
        jobs = "1 live run goes" if cut_off == 1 else f"{cut_off} live runs go"
        print(f"{jobs} on unmonitored. `stallwatch sync` uploads the rest, given a new token.")
