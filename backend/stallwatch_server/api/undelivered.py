"""Alerts that have not arrived, and what people can do about them."""

from __future__ import annotations

import re
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException
from pydantic import Field

from stallwatch._core.wire import ID_PATTERN
from stallwatch_server import clock
from stallwatch_server.access import Viewer
from stallwatch_server.api.replies import Reply
from stallwatch_server.services import Server
from stallwatch_server.store.records import runs, undelivered
from stallwatch_server.store.records.undelivered import Failure
from stallwatch_server.store.team.tokens import Token

router = APIRouter(prefix="/api/ui/alerts", include_in_schema=False)


class FailedAlerts(Reply):
    alerts: list[Failure]
    is_cut: bool  # there may be older ones
    routes: list[str]  # of the alerts' destinations, those that the server still has


class ChosenAlerts(Reply):
    keys: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=undelivered.MAX_LISTED)


@router.get("/failed")
def failed_alerts(server: Server, viewer: Viewer, run: str | None = None) -> FailedAlerts:
    with server.database.read() as connection:
        found = runs.find_run(connection, run) if run and re.match(ID_PATTERN, run) else None
        if run and found is None:
            return FailedAlerts(alerts=[], is_cut=False, routes=[])
        run_key = found.key if found else None
        listed = undelivered.failures(connection, viewer.projects, clock.now(), run_key)
    names = {route.name for route in server.settings.routes} & {f.destination for f in listed}
    is_cut = len(listed) == undelivered.MAX_LISTED
    return FailedAlerts(alerts=listed, is_cut=is_cut, routes=sorted(names))


def _still_failing(server: Server, viewer: Token, chosen: ChosenAlerts) -> list[Failure]:
    """The others have arrived since the page listed them, or are not the viewer's to see."""
    with server.database.read() as connection:
        listed = undelivered.failures(connection, viewer.projects, clock.now(), keys=chosen.keys)
    if not all(viewer.may_triage(f.owner) if f.run_id else viewer.is_server_admin for f in listed):
        raise HTTPException(403, "only an admin or the run's owner may do this")
    return listed


@router.post("/retry")
def retry_alerts(server: Server, viewer: Viewer, chosen: ChosenAlerts) -> ChosenAlerts:
    listed = _still_failing(server, viewer, chosen)
    keys, names = [f.key for f in listed], {f.destination for f in listed}
    if gone := names - {route.name for route in server.settings.routes}:
        raise HTTPException(409, f"the server no longer has a route named {min(gone)}")

    def retry(connection: sa.Connection) -> None:
        undelivered.requeue(connection, keys, clock.now())
        undelivered.end_back_off(connection, names, clock.now())

    server.writer.submit(retry).result()
    return ChosenAlerts(keys=keys)


@router.post("/dismiss")
def dismiss_alerts(server: Server, viewer: Viewer, chosen: ChosenAlerts) -> ChosenAlerts:
    keys = [failure.key for failure in _still_failing(server, viewer, chosen)]
    server.writer.submit(lambda connection: undelivered.dismiss(connection, keys)).result()
    return ChosenAlerts(keys=keys)
