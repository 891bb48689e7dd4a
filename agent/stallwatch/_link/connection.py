"""Opening the websocket to a server, and reading its answers."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Protocol, TypeVar

import msgspec
from websockets import exceptions
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.http11 import Response
from websockets.sync.client import ClientConnection, connect

from stallwatch._core.addresses import PREFIX
from stallwatch._core.connecting import Way, way_to
from stallwatch._core.wire import (
    INGEST_PATH,
    MAX_NAME_CHARS,
    TOKEN_REVOKED,
    Refusal,
    decode_from_server,
)
from stallwatch._settings import Settings

T = TypeVar("T")

CONNECT_LIMIT_S = 10
_FOREIGN = "its answer is not that of a Stallwatch server"
_KNOWN_OPTIONS = inspect.signature(connect).parameters  # they differ between its versions
_TLS_OPTION = "ssl_context" if "ssl_context" in _KNOWN_OPTIONS else "ssl"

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


class Connection(Protocol):
    """To a server, or to the relay that stands for it."""

    def send(self, payload: bytes, /) -> None: ...
    def recv(self, limit_s: float, /) -> str | bytes: ...


def receive(connection: Connection, expected: type[T], limit_s: float) -> T:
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
def open_connection(
    server: str, settings: Settings, path: str = INGEST_PATH, **options: Any
) -> Iterator[ClientConnection]:
    """What a user can mend comes as an OSError that says how."""
    way = way_to(server, "python_socks", is_websocket=True)
    options["additional_headers"] = settings.auth_headers()
    if server.startswith("https"):
        options[_TLS_OPTION] = settings.tls_context()
    if "proxy" in _KNOWN_OPTIONS:
        options["proxy"] = way.proxy
    elif way.proxy is not None:
        way = Way(None, way.proxy_name, "needs websockets 15 or newer")
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(
                connect(
                    "ws" + server.removeprefix("http") + path,
                    compression=None,
                    open_timeout=CONNECT_LIMIT_S,
                    close_timeout=1,
                    logger=_SILENT,
                    **options,
                )
            )
        except InvalidStatus as error:
            raise _explain_status(error.response, settings) from None
        except Exception as error:
            raise OSError(_explain_failure(error, way, server)) from None
        yield connection


def _explain_failure(error: Exception, way: Way, server: str) -> str:
    if isinstance(error, getattr(exceptions, "ProxyError", ())):
        status = getattr(getattr(error, "response", None), "status_code", None)
        return way.explain_proxy_status(status)
    if isinstance(error, OSError) and (reason := way.explain(error)):
        return reason
    # Such as the library's assertion, if the answer comes first.
    return _FOREIGN + ("; if it serves TLS, use https://" if server.startswith("http:") else "")


def _explain_status(response: Response, settings: Settings) -> OSError:
    refused, status = f"it refused the token in {PREFIX}TOKEN, which", response.status_code
    if status == HTTPStatus.UNAUTHORIZED:
        if settings.token:
            return TokenError(f"{refused} is unknown or revoked")
        return TokenError(f"it needs a token; set {PREFIX}TOKEN")
    if status == HTTPStatus.FORBIDDEN and settings.token:
        return TokenError(f"{refused} needs the role ingest")
    why = response.reason_phrase[:MAX_NAME_CHARS]
    is_telling = status == HTTPStatus.SERVICE_UNAVAILABLE and why.isprintable()
    return OSError(f"it answered with HTTP {status}" + (f": {why}" if is_telling else ""))
