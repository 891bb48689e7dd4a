"""The GPUs page: who uses each GPU now, its history, and what an admin can do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException
from pydantic import Field

from stallwatch._core.columns import Column
from stallwatch._core.wire import MAX_NAME_CHARS
from stallwatch_server import clock
from stallwatch_server.access import ServerAdmin, Viewer
from stallwatch_server.api import replies
from stallwatch_server.api.ui.push import pushed
from stallwatch_server.gpus import health, use
from stallwatch_server.services import Server, Services
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import gpu_history
from stallwatch_server.store.records.gpu_history import Card, Retirement, Review, RunLabel
from stallwatch_server.store.records.gpus import LiveGpu, live_gpus
from stallwatch_server.store.team.tokens import Token

router = APIRouter(prefix="/api/ui")

READINGS: list[Column] = ["utilization_percent", "memory_used_mib", "temperature_c", "power_w"]

_Name = Annotated[str, Field(max_length=MAX_NAME_CHARS, pattern=r"^[^\x00]*$")]
_Projects = Collection[str] | None


class GpuMark(replies.Reply):
    uuid: _Name
    # The latest trouble that the admin saw, so that one which came since is not passed over.
    dealt_with_until: Annotated[float, Field(ge=0, le=1e11)] | None


class HostMark(replies.Reply):
    host: _Name
    retired: bool


@router.websocket("/live/gpus")
@pushed
def follow_gpus(server: Server, viewer: Viewer) -> replies.Fleet:
    return _fleet(server.database, viewer.projects)


@router.post("/gpus/review", include_in_schema=False)
def review_gpu(server: Server, admin: ServerAdmin, mark: GpuMark) -> GpuMark:
    with server.database.read() as connection:
        if not gpu_history.has_gpu(connection, "uuid", mark.uuid):
            raise HTTPException(404, "no such GPU")
    now, until = clock.now(), mark.dealt_with_until
    review = None if until is None else Review(min(until, now), now, _name_of(admin, server))
    server.writer.submit(lambda c: gpu_history.set_review(c, mark.uuid, review)).result()
    return mark


@router.post("/hosts/retire", include_in_schema=False)
def retire_host(server: Server, admin: ServerAdmin, mark: HostMark) -> HostMark:
    now = clock.now()
    with server.database.read() as connection:
        if not gpu_history.has_gpu(connection, "host", mark.host):
            raise HTTPException(404, "no such host")
        reports = use.current(list(live_gpus(connection, None, READINGS)), now)
    if not mark.retired:
        server.writer.submit(lambda c: gpu_history.bring_back(c, mark.host)).result()
    elif any(report.host == mark.host for report in reports):
        raise HTTPException(409, "a job still reports from this host")
    else:
        retirement = Retirement(mark.host, now, _name_of(admin, server))
        server.writer.submit(lambda c: gpu_history.retire(c, retirement)).result()
    return mark


def _name_of(admin: Token, server: Services) -> str | None:
    return admin.name if server.settings.needs_sign_in else None


def _fleet(database: Database, projects: _Projects) -> replies.Fleet:
    with database.read() as connection:
        known = _Known(connection, projects)
        retired = gpu_history.retirements(connection)
    gpus = sorted(
        filter(None, map(known.describe, known.cards)),
        key=lambda gpu: (gpu.host, gpu.index, -gpu.seen_at, gpu.uuid),
    )
    hosts = sorted({gpu.host for gpu in gpus} & retired.keys())
    return replies.Fleet(
        gpus=gpus, retired=[replies.RetiredHost.model_validate(retired[host]) for host in hosts]
    )


class _Known:
    """Every project's readings and faults describe a GPU. Only the viewer's runs are named."""

    def __init__(self, connection: sa.Connection, projects: _Projects) -> None:
        self._projects, self._now = projects, clock.now()
        self.cards = gpu_history.cards(connection)
        self._silent = gpu_history.silent_users(connection)
        self._faults = gpu_history.faults(connection)
        self._runs = gpu_history.runs_with_faults(connection, projects)
        self._alarms = gpu_history.alarms(connection, projects)
        self._reviews = gpu_history.reviews(connection)
        self._live: dict[str, list[LiveGpu]] = defaultdict(list)
        for report in live_gpus(connection, None, READINGS):
            self._live[report.gpu.uuid].append(report)

    def describe(self, uuid: str) -> replies.FleetGpu | None:
        cards, events = self.cards[uuid], health.events_of(self._faults.get(uuid, ()))
        # A GPU leaves with the last run that reported it, unless it has had a fault.
        has_faults = any(event.advice for event in events) and not cards[0].simulated
        own = [c for c in cards if self._sees(c.project) and (c.last_attempt_key or has_faults)]
        if not own:
            return None
        card, alarms, review = own[0], self._alarms.get(uuid, []), self._reviews.get(uuid)
        concern = health.concern_of(events, alarms, review.until if review else 0.0)
        live = self._live.get(uuid, [])
        was_lost = cards[0].lost and concern is not None and health.LOST in concern.labels
        now_is = use.use_of(live, self._silent_on(cards), was_lost, self._now)
        users = [replies.GpuUser.model_validate(r) for r in now_is.runs if self._sees(r.project)]
        return replies.FleetGpu(
            **card._replace(lost=now_is.state == "lost", seen_at=round(cards[0].seen_at))._asdict(),
            index=card.gpu_index,
            state=now_is.state,
            is_reported=bool(use.current(live, self._now)),
            users=users,
            has_other_users=len(users) < len(now_is.runs),
            readings={column: round(value) for column, value in now_is.readings.items()},
            faults=[_fault(event, self._runs) for event in events],
            findings=[replies.GpuFinding.model_validate(alarm) for alarm in alarms],
            concern=replies.GpuConcern.model_validate(concern) if concern else None,
            review=replies.Signed.model_validate(review) if review else None,
        )

    def _sees(self, project: str) -> bool:
        return self._projects is None or project in self._projects

    def _silent_on(self, cards: list[Card]) -> list[RunLabel]:
        keys = ((card.last_attempt_key or 0, card.uuid) for card in cards)
        return [self._silent[key] for key in keys if key in self._silent]


def _fault(event: health.Event, runs: Mapping[int, RunLabel]) -> replies.GpuFault:
    return replies.GpuFault(
        **vars(event),
        runs=[replies.RunName.model_validate(runs[key]) for key in event.run_keys & runs.keys()],
    )
