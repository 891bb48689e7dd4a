"""`stallwatch serve`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import resource
import socket
import sys
import time

import uvicorn

from stallwatch._cli.support import CommandError, local_server
from stallwatch._core.addresses import is_loopback
from stallwatch._core.wire import MAX_MESSAGE_BYTES
from stallwatch._spool import pickup
from stallwatch_server import links
from stallwatch_server.app import create_app
from stallwatch_server.commands.configuration import DB_HELP, open_database, read_settings
from stallwatch_server.settings import DEFAULT_PORT, Settings
from stallwatch_server.store.database import Database
from stallwatch_server.store.team import tokens
from stallwatch_server.tasks import PeriodicTask

_FLAGS = {
    "host": "the address to listen on (default: 127.0.0.1)",
    "port": f"the port (default: {DEFAULT_PORT}; 0 picks a free one)",
    "db": DB_HELP,
    "public_url": "where people reach this server, for links in alerts; turns sign-in on",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for field, text in _FLAGS.items():
        parser.add_argument("--" + field.replace("_", "-"), help=text)
    parser.add_argument(
        "--auth", action="store_const", const=True, help="ask for a token even on loopback"
    )
    parser.add_argument("--stop", action="store_true", help="end the local server")
    # For `run`: take any port if the usual one is taken, and exit when long idle.
    parser.add_argument("--background", action="store_true", help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.stop:
            stopped = local_server.stop()
            print(
                f"Stopped the server at {stopped.url}" if stopped else "No local server is running"
            )
        else:
            given = {field: getattr(arguments, field) for field in (*_FLAGS, "auth")}
            _serve(read_settings(given), arguments.background)
    except (local_server.LocalServerError, OSError) as error:
        raise CommandError(str(error)) from None
    return 0


def _listen(host: str, port: int, or_any_port: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = host == "::" and socket.has_dualstack_ipv6()  # a name may lead to either kind
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        if or_any_port:
            return _listen(host, 0, or_any_port=False)
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise CommandError(
            f"cannot listen on {host}:{port}: {reason}; see --host and --port"
        ) from None


def _allow_many_sockets() -> None:
    """Each rank holds one, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def collect_garbage_rarely() -> None:
    """Batches are many small lists that form no cycle, and the collector would walk them all."""
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)


def _serve(settings: Settings, background: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    _allow_many_sockets()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port, background))
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url, public_url = links.url_of(host, port), links.public_url(settings, port)
        if settings.db is None:
            stack.enter_context(local_server.serving(url, public_url))
        database = open_database(settings)
        app = create_app(settings, database, public_url, url)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                ws_max_size=MAX_MESSAGE_BYTES,
                ws_per_message_deflate=False,
                timeout_graceful_shutdown=5,
            )
        )

        def exit_if_idle() -> None:
            if time.monotonic() - app.state.services.used_at > settings.idle_exit:
                server.should_exit = True

        if background:
            stack.callback(PeriodicTask("idle check", 1, exit_if_idle).stop)
        if settings.db is None and not settings.needs_sign_in:
            fetching = PeriodicTask("spool pickup", pickup.INTERVAL_S, pickup.Pickup(url).fetch)
            stack.callback(fetching.stop)
        _announce(settings, database, public_url)
        collect_garbage_rarely()
        server.run([listener])


def _announce(settings: Settings, database: Database, url: str) -> None:
    access = "It needs a token."
    if not settings.needs_sign_in:
        access = "There is no sign-in, so other users of this machine can read it; see --auth."
    where = f"Stallwatch is at {url} (database: {database})."
    print(where, access, file=sys.stderr)
    if settings.public_url is None and not is_loopback(settings.host):
        print(
            "Alerts link there. If people use another address, see --public-url.", file=sys.stderr
        )
    if settings.needs_sign_in:
        with database.write() as connection:
            secret = tokens.create_first_admin(connection, time.time())
        if secret is not None:  # not on stderr, which is the log
            print(f"Your admin token, shown only this once: {secret}", flush=True)
