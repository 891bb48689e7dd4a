"""The dashboard's files."""

from __future__ import annotations

import html
import importlib.resources
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles

from stallwatch_server.api.ui.viewer import SignedIn, who_is_looking
from stallwatch_server.plain_page import way_to_root

router = APIRouter(include_in_schema=False)

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the dashboard inside this package; a checkout keeps it at its root.
FRONTEND = next(
    folder
    for folder in (_PACKAGE / "frontend", _PACKAGE.parent.parent / "frontend")
    if folder.is_dir()
)
_FILES = StaticFiles(directory=FRONTEND)
_REVALIDATE = {"Cache-Control": "no-cache"}
# Plotly sets inline styles, and draws heatmaps as data: images.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'self'; frame-ancestors 'none'"
)


@router.get("/")
@router.get("/gpus")
@router.get("/hours")
@router.get("/compare")
@router.get("/explain")
@router.get("/runs/{run_id}")
@router.get("/runs/{run_id}/findings/{finding_id}")
def page(request: Request, viewer: Annotated[SignedIn, Depends(who_is_looking)]) -> HTMLResponse:
    """It names its viewer, so that no button appears before the page knows who may use it."""
    text = (
        (FRONTEND / "index.html")
        .read_text()
        # Every address in the page is relative to its base, so any path prefix works.
        .replace('<base href="./"', f'<base href="{way_to_root(request)}"')
        .replace('data-viewer=""', f'data-viewer="{html.escape(viewer.model_dump_json())}"')
    )
    return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY, **_REVALIDATE})


@router.get("/static/plotly.min.js")
def plotly() -> FileResponse:
    script = str(importlib.resources.files("plotly") / "package_data" / "plotly.min.js")
    return FileResponse(
        script, media_type="text/javascript", headers={"Cache-Control": "max-age=86400"}
    )


@router.get("/static/{name:path}")
async def asset(request: Request, name: str) -> Response:
    if not name.endswith((".js", ".css", ".svg")):
        raise HTTPException(404)
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_REVALIDATE)
    return response
