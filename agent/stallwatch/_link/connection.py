"""Opening the websocket to a server, and reading its answers."""

from __future__ import annotations

import contextlib
import inspect
import logging
import socket
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from stallwatch._core.addresses import PREFIX, is_loopback
from stallwatch._core.wire import INGEST_PATH, TOKEN_REVOKED, Refusal, decode_from_server
from stallwatch._settings import Settings

T = TypeVar("T")

CONNECT_LIMIT_S = 10
_FOREIGN = "its answer is not that of a Stallwatch server"
# Before version 13, websockets had another name for it.
_TLS_OPTION = "ssl_context" if "ssl_context" in inspect.signature(connect).parameters else "ssl"

# Outside the logging tree, so that the job's own handlers never see the library's chatter.
_SILENT = logging.Logger("stallwatch.link", logging.CRITICAL + 1)


class RefusedError(OSError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(f"it refused: {refusal.reason}")
        self.retry = refusal.retry
        self.deleted_ago_s = refusal.deleted_ago_s


class TokenError(OSError):
    pass


def is_about_token(error: Exception) -> bool:
    # A send may meet the close before the refusal that came first has been read.
    return isinstance(error, TokenError) or TOKEN_REVOKED in str(error)


def says_deleted(error: Exception) -> bool:
    return isinstance(error, RefusedError) and error.deleted_ago_s is not None


FAILURES = (OSError, WebSocketException)


def receive(connection: ClientConnection, expected: type[T], limit_s: float) -> T:
    payload = connection.recv(limit_s)
    try:
        message = decode_from_server(payload) if isinstance(payload, bytes) else None
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        message = None
    if isinstance(message, Refusal):
        raise RefusedError(message)
    if not isinstance(message, expected):
        raise OSError(_FOREIGN)
    return message


@contextlib.contextmanager
def open_connection(server: str, settings: Settings) -> Iterator[ClientConnection]:
    """What a user can mend comes as an OSError that says how."""
    parts = urlsplit(server)
    options: dict[str, Any] = {"additional_headers": settings.auth_headers()}
    if parts.scheme == "https":
        options[_TLS_OPTION] = settings.tls_context()
    with contextlib.ExitStack() as stack:
        if parts.hostname and is_loopback(parts.hostname):
            # Given a socket, the library ignores proxy variables, which it obeys even for loopback.
            port = parts.port or (443 if parts.scheme == "https" else 80)
            direct = socket.create_connection((parts.hostname, port), CONNECT_LIMIT_S)
            direct.settimeout(None)
            options["sock"] = stack.enter_context(direct)
        try:
            connection = stack.enter_context(
                connect(
                    "ws" + server.removeprefix("http") + INGEST_PATH,
                    compression=None,
                    open_timeout=CONNECT_LIMIT_S,
                    close_timeout=1,
                    logger=_SILENT,
                    **options,
                )
            )
        except InvalidStatus as error:
            raise _explain(error.response.status_code, settings) from None
        except ssl.SSLCertVerificationError as error:
            raise OSError(
                f"its certificate is not trusted: {error.verify_message}; see {PREFIX}CA_FILE"
            ) from None
        except FAILURES:
            raise
        except Exception as error:  # such as the library's assertion, if the answer comes first
            raise OSError(_FOREIGN) from error
        yield connection


def _explain(status: int, settings: Settings) -> OSError:
    refused = f"it refused the token in {PREFIX}TOKEN, which"
    if status == HTTPStatus.UNAUTHORIZED:
        if settings.token:
            return TokenError(f"{refused} is unknown or revoked")
        return TokenError(f"it needs a token; set {PREFIX}TOKEN")
    if status == HTTPStatus.FORBIDDEN and settings.token:
        return TokenError(f"{refused} needs the role ingest")
    return OSError(f"it answered with HTTP {status}")
