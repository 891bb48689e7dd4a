"""Stands before every route, known or not, so that a new one is guarded without being asked."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

import sqlalchemy as sa
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stallwatch._core import wire
from stallwatch_server.access import origins, sign_in
from stallwatch_server.access.credentials import Credential
from stallwatch_server.access.projects import ANYONE, TOKEN_KEY
from stallwatch_server.services import Services
from stallwatch_server.store.team.tokens import Token

OPEN_PATHS = ("/healthz", "/sign-in", "/sign-out")
VIEWERS_POSTS = ("/api/ui/explain",)  # they change no run
# Their routes keep a viewer to their own runs, most of them by taking ``Triager``.
OWNERS_POSTS = re.compile(
    r"/api/ui/(runs/[^/]+/mute|findings/[^/]+/(acknowledge|mute)|alerts/(retry|dismiss))"
)
RECHECK_INTERVAL_S = 1.0
_POLICY_VIOLATION = 1008
_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"referrer-policy", b"same-origin")]


def _refusal(status: int, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)


def _role_needed(connection: HTTPConnection) -> str:
    path = connection.scope["path"]
    if path == wire.INGEST_PATH:
        return "ingest"
    for_viewers = path in VIEWERS_POSTS or OWNERS_POSTS.fullmatch(path)
    return "viewer" if origins.is_reading(connection) or for_viewers else "admin"


class Gate:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services
        self._settings = services.settings
        self._database = services.database
        self._rechecks: dict[Credential, asyncio.Task[Token | None]] = {}
        self._rechecked_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        connection = HTTPConnection(scope)
        credential = Credential.of(connection) if self._settings.needs_sign_in else None
        if refusal := await self._admit(connection, credential):
            await refusal(scope, receive, send_with_headers)
        elif credential is not None and scope["type"] == "websocket":
            await self._serve_while_valid(credential, scope, receive, send)
        elif scope["type"] == "websocket":
            await self._app(scope, receive, send)
        else:
            with self._services.answering():
                await self._app(scope, receive, send_with_headers)

    async def _admit(
        self, connection: HTTPConnection, credential: Credential | None
    ) -> Response | None:
        """The refusal, if there is one."""
        if "\0" in connection.scope["path"] or b"%00" in connection.scope["query_string"]:
            return _refusal(400, "the address holds a NUL character")  # PostgreSQL would fail on it
        has_cookie = credential is not None and credential.is_cookie
        if origins.is_cross_site(connection, self._settings.public_url, has_cookie):
            return _refusal(403, "this request comes from another site; see --public-url")
        if not self._settings.needs_sign_in:
            if not origins.is_addressed_to_loopback(connection):
                return _refusal(403, "this server answers as localhost only; see --public-url")
            connection.scope[TOKEN_KEY] = ANYONE
            return None
        if connection.scope["path"] in OPEN_PATHS:
            return None
        try:
            token = (
                await asyncio.to_thread(credential.look_up, self._database) if credential else None
            )
        except sa.exc.SQLAlchemyError:
            return _refusal(503, "the database does not answer")
        if token is None:
            return sign_in.challenge(connection)
        if token.role not in (needed := _role_needed(connection), "admin"):
            return _refusal(403, f"this needs a token with the role {needed}, not {token.role}")
        connection.scope[TOKEN_KEY] = token
        return None

    async def _serve_while_valid(
        self, credential: Credential, scope: Scope, receive: Receive, send: Send
    ) -> None:
        serving = asyncio.ensure_future(self._app(scope, receive, send))
        try:
            while not (await asyncio.wait([serving], timeout=RECHECK_INTERVAL_S))[0]:
                if not await self._is_still_valid(credential):
                    serving.cancel()
                    await _say_revoked(scope, send)
                    return
            serving.result()
        finally:
            serving.cancel()

    async def _is_still_valid(self, credential: Credential) -> bool:
        """A thousand ranks with one token share one query."""
        if time.monotonic() - self._rechecked_at > RECHECK_INTERVAL_S:
            self._rechecks, self._rechecked_at = {}, time.monotonic()
        if credential not in self._rechecks:
            looking_up = asyncio.to_thread(credential.look_up, self._database)
            self._rechecks[credential] = asyncio.create_task(looking_up)
        try:
            return await asyncio.shield(self._rechecks[credential]) is not None
        except sa.exc.SQLAlchemyError:
            return True  # nothing can be read or written meanwhile


async def _say_revoked(scope: Scope, send: Send) -> None:
    reason = wire.TOKEN_REVOKED
    with contextlib.suppress(OSError, RuntimeError):  # the peer has left already
        if scope["path"] == wire.INGEST_PATH:
            await send({"type": "websocket.send", "bytes": wire.encode(wire.Refusal(reason))})
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": reason})
