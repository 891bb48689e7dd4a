"""Where a browser trades a token for a cookie.

Every address here is relative, and the cookie takes its path from the page, so any prefix works.
"""

from __future__ import annotations

import asyncio
import html
import math
import re
import time
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.requests import ClientDisconnect, HTTPConnection

from stallwatch_server import clock
from stallwatch_server.access.credentials import COOKIE, Credential
from stallwatch_server.access.origins import is_reading
from stallwatch_server.access.throttle import Throttle
from stallwatch_server.plain_page import plain_page, wants_page, way_to_root
from stallwatch_server.services import Server
from stallwatch_server.store.team import tokens

router = APIRouter(include_in_schema=False)

SESSION_S = 30 * 86_400
_MAX_FORM_BYTES = 4096
_OWN_PAGE = re.compile(r"/?((?!sign-)(\w[\w.-]*(/\w[\w.-]*)*)?([?#][!-~]*)?)", re.ASCII)
# A browser never sends an address's fragment.
_KEEP_FRAGMENT = (
    'const { next } = document.forms[0]; if (!next.value.includes("#")) next.value += location.hash'
)


def _go_to(next_page: str) -> Response:
    """To the list of runs, unless it is a page of this site."""
    own = _OWN_PAGE.fullmatch(next_page)
    return RedirectResponse("./" + (own[1] if own else ""), 303)


def _form(status: int, next_page: str, problem: str = "", root: str = "./") -> Response:
    return plain_page(
        "Sign in to Stallwatch",
        (f'<p role="alert">{problem}</p>' if problem else "")
        + f'<form method="post" action="{root}sign-in">'
        f'<input type="hidden" name="next" value="{html.escape(next_page)}">'
        '<label>Token <input type="password" name="token" required autofocus></label>'
        "<button>Sign in</button></form>"
        "<p>Whoever runs this server can make you one with "
        "<code>stallwatch&nbsp;token&nbsp;create</code>.</p>",
        status,
        _KEEP_FRAGMENT,
    )


def challenge(connection: HTTPConnection) -> Response:
    """The 401. A browser gets the form, and comes back to the page that it asked for."""
    response: Response = JSONResponse({"detail": "this needs a valid token"}, 401)
    if wants_page(connection):
        path, query = connection.scope["path"][1:], connection.scope["query_string"]
        wanted = f"{path}?{query.decode('latin-1')}" if query else path
        response = _form(
            401, wanted if is_reading(connection) else "", root=way_to_root(connection)
        )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


@router.get("/sign-in")
def sign_in_page(request: Request, server: Server, next: str = "") -> Response:
    if not server.settings.needs_sign_in:
        return _go_to(next)
    credential = Credential.of(request)
    if credential is None or (token := credential.look_up(server.database)) is None:
        return _form(200, next)
    if next:  # another tab has signed in meanwhile
        return _go_to(next)
    return plain_page(
        "Stallwatch",
        f"<p>You are signed in as <b>{html.escape(token.name)}</b> ({token.role}). "
        '<a href="./">See the runs</a>.</p>'
        '<form method="post" action="sign-out"><button>Sign out</button></form>',
    )


@router.post("/sign-in")
async def sign_in(request: Request, server: Server) -> Response:
    form = await _read_form(request)
    next_page = form.get("next", "")
    throttle: Throttle = request.app.state.throttle
    address = request.client.host if request.client else ""
    if wait_s := math.ceil(throttle.wait_s(address, time.monotonic())):
        refusal = _form(429, next_page, f"Too many failed tries. Wait {wait_s} s.")
        refusal.headers["Retry-After"] = str(wait_s)
        return refusal
    # Counted before the look-up, or tries sent together would all get through.
    throttle.note_failure(address, time.monotonic())
    offered = Credential(form.get("token", "").strip(), is_cookie=False)
    token = await asyncio.to_thread(offered.look_up, server.database)
    if token is None:
        return _form(401, next_page, "That token is unknown or was revoked.")
    throttle.forgive(address)
    if token.role == "ingest":
        return _form(403, next_page, "That token only sends data. Use a viewer's or an admin's.")
    session = await server.write(lambda c: tokens.open_session(c, token, clock.now(), SESSION_S))
    response = _go_to(next_page)
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    # Lax, not Strict: a link in an alert must open the run, not this form.
    response.set_cookie(
        COOKIE, session, SESSION_S, path=None, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.get("/sign-out")
def sign_out_page() -> Response:
    """A link must not sign anyone out, so it leads to the page with the button."""
    return RedirectResponse("sign-in", 303)


@router.post("/sign-out")
async def sign_out(request: Request, server: Server) -> Response:
    """It needs no valid session: whoever has none is signed out already."""
    session = Credential(request.cookies.get(COOKIE, ""), is_cookie=True)
    if await asyncio.to_thread(session.look_up, server.database):
        await server.write(lambda connection: tokens.close_session(connection, session.secret))
    response = RedirectResponse("sign-in", 303)
    response.set_cookie(COOKIE, max_age=0, path=None, httponly=True)
    return response


async def _read_form(request: Request) -> dict[str, str]:
    body = b""
    try:
        async for part in request.stream():
            body += part
            if len(body) > _MAX_FORM_BYTES:
                raise HTTPException(413, "the form is too large")
    except ClientDisconnect:
        raise HTTPException(400, "the form is incomplete") from None
    return dict(parse_qsl(body.decode(errors="replace")))
