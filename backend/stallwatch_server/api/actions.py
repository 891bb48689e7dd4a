"""What people can do to a run or a finding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException, Query
from pydantic import Field

from stallwatch._core.wire import MAX_WORLD_SIZE
from stallwatch_server import clock
from stallwatch_server.access import Triager
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.replies import Reply
from stallwatch_server.services import Server, Services
from stallwatch_server.snapshot import Question
from stallwatch_server.store.records import findings, requests, runs, telling

_Rank = Annotated[int, Field(ge=0, lt=MAX_WORLD_SIZE)]

router = APIRouter()
_dashboard = APIRouter(prefix="/api/ui", include_in_schema=False)


class Switch(Reply):
    on: bool


class StackRequest(Reply):
    request_id: str
    requested_at: float


def _run_key(server: Services, run_id: str) -> int:
    with server.database.read() as connection:
        return run_or_404(connection, run_id).key


def _mute(server: Services, flip: Callable[[sa.Connection], None]) -> None:
    def write(connection: sa.Connection) -> None:
        flip(connection)
        telling.catch_up(connection, clock.now())

    server.writer.submit(write).result()


@_dashboard.post("/findings/{finding_id}/acknowledge")
def acknowledge(server: Server, who: Triager, finding_id: str, switch: Switch) -> Switch:
    by = who.name if server.settings.needs_sign_in else None
    at = clock.now() if switch.on else None
    server.writer.submit(lambda c: findings.set_acknowledged(c, finding_id, at, by)).result()
    return switch


@_dashboard.post("/findings/{finding_id}/mute")
def mute_finding(server: Server, who: Triager, finding_id: str, switch: Switch) -> Switch:
    _mute(server, lambda connection: findings.set_muted(connection, finding_id, switch.on))
    return switch


@_dashboard.post("/runs/{run_id}/mute")
def mute_run(server: Server, who: Triager, run_id: str, switch: Switch) -> Switch:
    key = _run_key(server, run_id)
    _mute(server, lambda connection: runs.set_muted(connection, key, switch.on))
    return switch


@_dashboard.post("/runs/{run_id}/stacks")
def request_stacks(
    server: Server, run_id: str, rank: Annotated[list[_Rank] | None, Query(max_length=1024)] = None
) -> StackRequest:
    """Asks the latest attempt: all of its ranks, or those that are named."""
    with server.database.read() as connection:
        run = run_or_404(connection, run_id)
        attempt = attempt_or_404(connection, run, None)
    if attempt is None:
        raise HTTPException(409, "no rank has reported yet")
    question, now = Question("stacks", rank), clock.now()
    made = server.writer.submit(lambda c: requests.make(c, run.key, attempt, question, now))
    return StackRequest(request_id=made.result(), requested_at=now)


router.include_router(_dashboard)
