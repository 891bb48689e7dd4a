"""One run: its verdict, findings, workers and stacks."""

from __future__ import annotations

import sqlalchemy as sa
from fastapi import APIRouter, HTTPException
from msgspec.structs import asdict

from stallwatch._core.columns import CHARTS
from stallwatch._core.stacks import working_threads
from stallwatch_server import clock
from stallwatch_server.access import Viewer
from stallwatch_server.api import replies
from stallwatch_server.api.layout import describe_layout
from stallwatch_server.api.lookup import attempt_or_404, run_or_404
from stallwatch_server.api.ui.lull import lull_of
from stallwatch_server.api.ui.push import pushed
from stallwatch_server.api.ui.training import describe_training, first_non_finite
from stallwatch_server.api.ui.verdict import ranked_findings, verdict
from stallwatch_server.api.ui.window import Moment
from stallwatch_server.api.ui.workers import describe_workers, silent_after_s
from stallwatch_server.diagnosis.lifecycle.course import Sequel, end_of
from stallwatch_server.run_states import RunState
from stallwatch_server.services import Server
from stallwatch_server.snapshot import Snapshot
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import requests, restarts, search
from stallwatch_server.store.records.findings import attempt_key_of
from stallwatch_server.store.records.gpus import used_gpus
from stallwatch_server.store.records.runs import Attempt, Run, attempts_of, count_lost_batches
from stallwatch_server.store.records.snapshots import load_launchers, load_snapshot

router = APIRouter(prefix="/api/ui")

MAX_FINDINGS = 100
MAX_RESTARTS = 10
MAX_STACK_GROUPS = 32
_END_STATES: dict[str, RunState] = {
    "finished": "finished",
    "stopped": "stopped",
    "lost": "no_contact",
}


@router.websocket("/live/runs/{run_id}")
@pushed
def follow_run(
    server: Server,
    viewer: Viewer,
    run_id: str,
    attempt: int | None = None,
    finding: str | None = None,
    at: Moment = None,
) -> replies.RunDetail | replies.UnknownRun:
    """Shows the attempt that is named, or else that of the finding or time, or else the latest."""
    try:
        storing_s = server.lag.storing_s(clock.now())
        return _detail(server.database, viewer, run_id, attempt, finding, at, storing_s)
    except HTTPException:
        return replies.UnknownRun()  # it may be about to report


def _detail(
    database: Database,
    viewer: Viewer,
    run_id: str,
    number: int | None,
    finding_id: str | None,
    moment: float | None = None,
    storing_s: float = 0.0,
) -> replies.RunDetail:
    now = clock.now()  # what is read is as old as this, however long reading takes
    with database.read() as connection:
        run = run_or_404(connection, run_id, viewer)
        attempts = attempts_of(connection, run.key)
        if number is None and finding_id is not None:
            key = attempt_key_of(connection, run.key, finding_id)
            number = next((a.number for a in attempts if a.key == key), None)
        elif number is None and moment is not None:
            begun = [(a.started_at, a.number) for a in attempts if a.started_at <= moment]
            number = max(begun)[1] if begun else 0
        by_number: dict[int | None, int] = {a.number: a.number for a in attempts}
        attempt = attempt_or_404(connection, run, by_number.get(number))
        ranked = ranked_findings(connection, run, attempts, attempt, MAX_FINDINGS, finding_id)
        snapshot, state = _as_it_stands(connection, run, attempts, attempt)
        lost_batches = count_lost_batches(connection, run.key)
        restarted = restarts.latest_restarts(connection, attempts, MAX_RESTARTS)
        series = search.series_kinds(connection, attempt.key) if attempt else {}
        lull = lull_of(snapshot, now)
        training = describe_training(connection, attempt, snapshot, state, lull)
    summed_up = verdict(run, state, ranked, lull)
    needed = (finding_id, summed_up.finding_id)
    used, first = used_gpus(snapshot), next(iter(snapshot.ranks), None)
    heard_at = max((rank.heard_at for rank in snapshot.ranks), default=run.heard_at)
    return replies.RunDetail(
        now=now,
        run=replies.Run.model_validate(run),
        verdict=summed_up,
        findings=[f for at, f in enumerate(ranked) if at < MAX_FINDINGS or f.id in needed],
        attempts=len(attempts),
        attempt=replies.Attempt(**vars(attempt), heard_at=heard_at, state=state)
        if attempt
        else None,
        workers=describe_workers(snapshot),
        silent_after_s=silent_after_s(snapshot, storing_s),
        layout=describe_layout(snapshot),
        gpus=[
            replies.RunGpu(**asdict(gpu), host=host, used=uuid in used)
            for uuid, (host, gpu) in sorted(snapshot.gpus.items())
        ],
        lost_batches=lost_batches,
        failing_rules=list(run.failing_rules),
        restarts=restarted,
        charts=CHARTS,
        series=series,
        non_finite=first_non_finite(snapshot),
        training=training,
        facts=replies.Facts.model_validate(first.facts) if first else None,
    )


def _as_it_stands(
    connection: sa.Connection, run: Run, attempts: list[Attempt], attempt: Attempt | None
) -> tuple[Snapshot, RunState]:
    """The run's state is that of its latest attempt."""
    if attempt is None:
        return load_snapshot(connection, None, load_launchers(connection, run.key)), run.state
    if attempt == attempts[-1]:
        return load_snapshot(connection, attempt, []), run.state
    snapshot = load_snapshot(connection, attempt, load_launchers(connection, run.key))
    how = end_of(snapshot, Sequel(attempts[attempt.number + 1].started_at)).how
    return snapshot, _END_STATES.get(how, "failed")


@router.get("/runs/{run_id}/stacks")
def read_stacks(server: Server, run_id: str, request: str | None = None) -> replies.Stacks:
    """The answers to a request, by default the latest. Ranks at the same lines form one group."""
    with server.database.read() as connection:
        run = run_or_404(connection, run_id)
        if (answers := requests.stacks(connection, run.key, request)) is None:
            raise HTTPException(404, "no such request")
        snapshot = load_snapshot(connection, attempt_or_404(connection, run, answers.attempt), [])
    groups: dict[object, replies.StackGroup] = {}
    silent, declined, asked = [], [], answers.question.ranks
    for rank in snapshot.ranks:
        if asked is not None and rank.rank not in asked:
            continue
        if rank.facts.captures is not None and "stacks" not in rank.facts.captures:
            declined.append(rank.rank)
            continue
        if artifact := answers.by_rank.get(rank.rank):
            threads = artifact.threads
        elif rank.stall and rank.received_at["stall"] >= answers.asked_at:  # from an older agent
            threads = rank.stall.threads
        elif rank.testimony and rank.condition == "frozen" and rank.testimony.threads:
            threads = rank.testimony.threads
        else:
            silent += [] if rank.has_ended else [rank.rank]
            continue
        place = tuple((f.file, f.line) for t in working_threads(threads) for f in t.frames)
        group = groups.setdefault(place, replies.StackGroup(ranks=[], threads=threads))
        group.ranks.append(rank.rank)
    rarest_first = sorted(groups.values(), key=lambda group: len(group.ranks))
    left_out = sum(len(group.ranks) for group in rarest_first[MAX_STACK_GROUPS:])
    return replies.Stacks(
        stacks=rarest_first[:MAX_STACK_GROUPS],
        silent_ranks=silent,
        declined_ranks=declined,
        left_out=left_out,
    )
