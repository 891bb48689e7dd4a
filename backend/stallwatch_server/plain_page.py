"""A page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
import html
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'"
)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
main { margin: 8vh auto; padding: 0 24px; max-width: 52rem }
main:has(form) { max-width: 24rem; margin-top: 18vh }
input, button { box-sizing: border-box; width: 100%; margin: 6px 0; padding: 9px; font: inherit }
button { border: 0; border-radius: 6px; background: #1d4ed8; color: #fff; cursor: pointer }
[role=alert] { padding: 8px 12px; border-left: 4px solid #dc2626; background: #dc262618 }
section { margin-top: 24px; border-top: 1px solid #8885 }
th, td { padding: 2px 24px 2px 0; text-align: left; vertical-align: top }
h3, code { font-family: ui-monospace, monospace }
"""


def way_to_root(connection: HTTPConnection) -> str:
    """From the page that was asked for, whatever prefix a proxy has taken off its path."""
    depth: int = connection.scope["raw_path"].count(b"/") - 1
    return "../" * depth or "./"


def plain_page(title: str, body: str, status: int = 200, script: str = "") -> HTMLResponse:
    """Both texts are HTML: escape what goes into them. The page must work without its script."""
    policy = _POLICY
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy, body = f"{policy}; script-src 'sha256-{digest}'", f"{body}<script>{script}</script>"
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{title}</title><link rel="icon" href="data:,"><style>{_STYLE}</style>'
        f"<main><h1>{title}</h1>{body}</main></html>",
        status,
        {"Content-Security-Policy": policy, "Cache-Control": "no-store"},
    )


def wants_page(connection: HTTPConnection) -> bool:
    """A browser that follows a link, as opposed to a script or a program."""
    return "text/html" in connection.headers.get("accept", "")


async def show_error(request: Request, error: HTTPException) -> Response:
    """A page for a person, such as one who opens a link to an export, and JSON for the rest."""
    if not wants_page(request):
        return await http_exception_handler(request, error)
    body = (
        f"<p>The server says: {html.escape(str(error.detail))}.</p>"
        f'<p><a href="{way_to_root(request)}">See all runs</a></p>'
    )
    page = plain_page(HTTPStatus(error.status_code).phrase, body, error.status_code)
    page.headers.update(error.headers or {})
    return page
