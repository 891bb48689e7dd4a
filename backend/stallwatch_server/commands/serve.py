"""`stallwatch serve`."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import logging
import socket
import ssl
import sys
import time

import uvicorn

from stallwatch._cli.support import CommandError, data_folder, local_server
from stallwatch._core.addresses import is_loopback
from stallwatch._core.wire import MAX_MESSAGE_BYTES
from stallwatch._spool import pickup
from stallwatch_server import links, open_files
from stallwatch_server.app import create_app
from stallwatch_server.commands.configuration import (
    DB_HELP,
    database_url,
    open_database,
    read_settings,
)
from stallwatch_server.settings import DEFAULT_PORT, Settings
from stallwatch_server.store.database import Database
from stallwatch_server.store.team import tokens
from stallwatch_server.tasks import PeriodicTask

_FLAGS = {
    "host": "the address to listen on (default: 127.0.0.1)",
    "port": f"the port (default: {DEFAULT_PORT}; 0 picks a free one)",
    "db": DB_HELP,
    "public_url": "where people reach this server, for links in alerts; turns sign-in on",
    "tls_cert": "a PEM file with the server's certificate and its chain; turns HTTPS on",
    "tls_key": "a PEM file with its key (default: the certificate's file)",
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
    except (data_folder.LocalServerError, OSError) as error:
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


def _check_certificate(settings: Settings) -> None:
    """uvicorn would end in a traceback, or ask for the key's password."""
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise CommandError("--tls-key needs --tls-cert", 2)
        return
    for path in filter(None, (settings.tls_cert, settings.tls_key)):
        try:
            open(path, "rb").close()
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror}", 2) from None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise CommandError("--tls-key is not the key of the first certificate", 2) from None
        raise CommandError(
            "--tls-cert and --tls-key must be a certificate and its key in PEM format, "
            "without a password",
            2,
        ) from None


# The writer gives up the GIL hundreds of times in a commit, and each time waits this long to get it
# back from the rules.
SWITCH_INTERVAL_S = 0.0005
_M_ARENA_MAX = -8  # from glibc's malloc.h


def collect_garbage_rarely() -> None:
    """Batches are many small lists that form no cycle, and the collector would walk them all."""
    gc.freeze()
    gc.set_threshold(400_000, 10, 10)


def _share_freed_memory() -> None:
    """glibc would keep for each thread what it has freed, and ours take turns at large arrays."""
    with contextlib.suppress(AttributeError):  # musl has one heap anyway
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _serve(settings: Settings, background: bool) -> None:
    _share_freed_memory()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    open_files.raise_limit()
    _check_certificate(settings)
    db = database_url(settings, may_move=background)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port, background))
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        listening_at, public_url = links.url_of(host, port), links.public_url(settings, port)
        url = public_url if settings.tls_cert else listening_at  # by the name on the certificate
        if settings.db is None:
            stack.enter_context(local_server.serving(url, public_url))
        database = open_database(db)
        app = create_app(settings, database, public_url, listening_at)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                http=open_files.protocol_within_limit,  # type: ignore[arg-type]
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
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
        sys.setswitchinterval(SWITCH_INTERVAL_S)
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
