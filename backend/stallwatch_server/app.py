"""Puts the server together."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import socket as sockets
import threading
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa
from fastapi import Depends, FastAPI, Request, WebSocket, status
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from stallwatch import __version__
from stallwatch_server import clock, lag_watch
from stallwatch_server.access import sign_in
from stallwatch_server.access.gate import Gate
from stallwatch_server.access.projects import check_project
from stallwatch_server.access.throttle import Throttle
from stallwatch_server.alerts import editor
from stallwatch_server.alerts.dispatcher import Dispatcher
from stallwatch_server.api import (
    actions,
    export,
    export_logged,
    health,
    hours,
    housekeeping,
    metrics,
    reference,
    runs,
    traces,
    ui,
    undelivered,
)
from stallwatch_server.api.replies import problem
from stallwatch_server.diagnosis import rounds
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.gpus import survey
from stallwatch_server.hours import bookkeeper
from stallwatch_server.ingest import socket
from stallwatch_server.ingest.coalescing import coalesce_reads
from stallwatch_server.lag import Lag
from stallwatch_server.plain_page import show_error
from stallwatch_server.services import Services
from stallwatch_server.settings import Settings
from stallwatch_server.store import folding
from stallwatch_server.store.damage import DamageError
from stallwatch_server.store.database import Database, SlowReadError
from stallwatch_server.store.purge import Purge
from stallwatch_server.store.series import retention
from stallwatch_server.store.team.presence import CHECK_IN_INTERVAL_S, Presence
from stallwatch_server.store.writer import Writer
from stallwatch_server.tasks import PeriodicTask

ALERT_INTERVAL_S = 0.2
RETENTION_INTERVAL_S = 60.0
PURGE_INTERVAL_S = 5.0
_DAY_S = 86_400
# What the gate answers.
_NO_TOKEN = problem(401, "The server asks for a token, and got no valid one")
_FORBIDDEN = problem(403, "The request comes from another site, or the token's role forbids it")


def create_app(settings: Settings, database: Database, public_url: str, url: str = "") -> FastAPI:
    """Links lead to ``public_url``, which servers may share. ``url`` is where this one listens."""
    writer = Writer(database)
    presence = Presence(writer, f"{sockets.gethostname()} {url or public_url}")
    judge = Judge(database, writer, settings, clock.now(), presence)
    services = Services(settings, database, writer, presence, judge, Lag(writer))

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stopping = threading.Event()  # nobody then waits long for Slack
        services.tasks += _start_tasks(services, stopping, public_url)
        coalescing = asyncio.create_task(coalesce_reads(services))
        yield
        stopping.set()
        coalescing.cancel()
        for task in services.tasks:
            await asyncio.to_thread(task.stop)
        presence.check_out()
        writer.close()
        database.close()

    app = FastAPI(
        title="Stallwatch",
        version=__version__,
        lifespan=lifespan,
        dependencies=[Depends(check_project)],
        exception_handlers=dict.fromkeys(
            (sa.exc.OperationalError, SlowReadError), _database_is_down
        ),
        responses=_FORBIDDEN,
        redirect_slashes=False,  # the redirect would lose a proxy's path prefix
        # FastAPI's own documentation pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
    )
    app.state.services = services
    app.state.public_url = public_url
    app.state.throttle = Throttle()
    app.exception_handler(RequestValidationError)(_invalid_request)
    app.exception_handler(HTTPException)(show_error)
    app.add_middleware(Gate, services=services)
    app.include_router(health.router)
    public = (socket, metrics, runs, hours, housekeeping, export, export_logged, traces)
    for module in (*public, actions, undelivered, reference, sign_in, ui):
        app.include_router(module.router, responses=_NO_TOKEN)
    return app


async def _invalid_request(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer repeats the input, and fails if that holds a NaN or a lone surrogate."""
    faults = [{key: fault[key] for key in ("type", "loc", "msg")} for fault in error.errors()]
    return Response(json.dumps({"detail": faults}), 422, media_type="application/json")


async def _database_is_down(peer: Request | WebSocket, error: Exception) -> Any:
    if isinstance(peer, WebSocket):
        return await peer.close(status.WS_1013_TRY_AGAIN_LATER)
    reason = error if isinstance(error, SlowReadError) else "the database does not answer"
    if isinstance(error, DamageError):
        reason = error.reason
    return JSONResponse({"detail": str(reason)}, 503)


def _start_tasks(
    services: Services, stopping: threading.Event, public_url: str
) -> list[PeriodicTask]:
    settings, database, writer = services.settings, services.database, services.writer
    presence = services.presence
    dispatcher = Dispatcher(database, writer, settings.routes, public_url, stopping=stopping)
    threads = editor.Editor(database, writer, settings.routes, public_url, stopping=stopping)
    limits = retention.Limits(
        settings.keep_raw_days * _DAY_S,
        max(settings.keep_rollups_days, settings.keep_raw_days) * _DAY_S,
        settings.max_size_gib * 2**30,
    )

    judging = rounds.Rounds(services.judge, services.lag, settings)
    watch = lag_watch.LagWatch(services.lag, writer, presence.name, settings.behind_after)
    folder = folding.Folder(
        database, writer, presence.is_mine, lambda: clock.now() < services.lag.hurried_until
    )

    def trim() -> bool:
        if not presence.is_mine("retention"):
            return False
        return writer.submit(
            lambda c: retention.trim(c, limits, clock.now()), routine=True
        ).result()

    surveyor = survey.Surveyor(database, writer)
    purge = Purge(database, writer, surveyor.salvage)
    books = bookkeeper.Bookkeeper(database, writer)

    def count_hours() -> None:
        if presence.is_mine("hours"):
            books.count_some(clock.now())

    return [
        PeriodicTask("check-in", CHECK_IN_INTERVAL_S, presence.check_in),
        PeriodicTask("judge", rounds.INTERVAL_S, judging.judge_due),
        PeriodicTask("lag", lag_watch.INTERVAL_S, lambda: watch.check(clock.now())),
        PeriodicTask("rollup", folding.INTERVAL_S, folder.fold_slice),
        PeriodicTask("retention", RETENTION_INTERVAL_S, trim, first_after_s=1),
        PeriodicTask(
            "GPU survey",
            survey.INTERVAL_S,
            lambda: surveyor.survey_some() if presence.is_mine("gpus") else None,
        ),
        PeriodicTask("hours", bookkeeper.INTERVAL_S, count_hours),
        PeriodicTask(
            "purge", PURGE_INTERVAL_S, lambda: presence.is_mine("purge") and purge.remove_slice()
        ),
        PeriodicTask("alert routing", ALERT_INTERVAL_S, dispatcher.route_new),
        PeriodicTask(
            "slack threads",
            editor.INTERVAL_S,
            lambda: threads.edit_one() if presence.is_mine("slack threads") else None,
        ),
        # A thread each, so that a slow destination delays no other.
        *(
            PeriodicTask(
                f"courier to {route.name}",  # a released label in /metrics
                ALERT_INTERVAL_S,
                functools.partial(dispatcher.deliver, route),
            )
            for route in settings.routes
        ),
    ]
