"""Keeps a token within its projects, and an owner within their own runs."""

from __future__ import annotations

import asyncio
import re
from typing import Annotated

from fastapi import Depends, HTTPException
from starlette.requests import HTTPConnection

from stallwatch._core.wire import ID_PATTERN
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import findings, runs
from stallwatch_server.store.team.tokens import Token

TOKEN_KEY = "stallwatch.token"  # in the ASGI scope, put there by the gate
ANYONE = Token(0, "no sign-in", "admin", None, 0.0)
_WAITING_FOR_A_RUN = ("/runs/", "/api/ui/live/runs/")


async def _token(connection: HTTPConnection) -> Token:
    token: Token = connection.scope[TOKEN_KEY]
    return token


Viewer = Annotated[Token, Depends(_token)]


async def _server_admin(token: Viewer) -> Token:
    if not token.is_server_admin:
        raise HTTPException(403, "this needs an admin's token that is bound to no project")
    return token


ServerAdmin = Annotated[Token, Depends(_server_admin)]


def _runs_in(database: Database, path: dict[str, str]) -> dict[str, runs.Run | None]:
    """The run behind the path's "run" and behind its "finding"."""
    look_ups = {"run": runs.find_run, "finding": findings.run_of}
    with database.read() as connection:
        return {
            part: look_up(connection, given) if re.match(ID_PATTERN, given) else None
            for part, look_up in look_ups.items()
            if (given := path.get(f"{part}_id")) is not None
        }


async def _visible_runs(connection: HTTPConnection, token: Token) -> list[runs.Run]:
    """One answer for what is another project's and for what does not exist."""
    database = connection.app.state.services.database
    found = await asyncio.to_thread(_runs_in, database, connection.path_params)
    for part, run in found.items():
        if run is None or not token.covers(run.project):
            raise HTTPException(404, f"no such {part}")
    return [run for run in found.values() if run]


async def check_project(connection: HTTPConnection) -> None:
    """A dependency of every route. What a token may not see does not exist for it.

    A run's page and its websocket wait for a run that does not exist, so they are never refused.
    The page holds no data, and the websocket checks the project before each message.
    """
    token, path = connection.scope.get(TOKEN_KEY), connection.scope["path"]
    waits = path.startswith(_WAITING_FOR_A_RUN)
    if token is not None and token.projects is not None and connection.path_params and not waits:
        await _visible_runs(connection, token)


async def _triager(connection: HTTPConnection, token: Viewer) -> Token:
    if not all(token.may_triage(run.owner) for run in await _visible_runs(connection, token)):
        raise HTTPException(403, "only an admin or the run's owner may do this")
    return token


# Also says that the path's run or finding exists.
Triager = Annotated[Token, Depends(_triager)]
