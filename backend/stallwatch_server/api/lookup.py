"""From a path to a run or an attempt, or to a 404."""

from __future__ import annotations

import re

import sqlalchemy as sa
from fastapi import HTTPException

from stallwatch._core.wire import ID_PATTERN
from stallwatch_server.api.replies import problem
from stallwatch_server.store.records.runs import Attempt, Run, attempts_of, find_run
from stallwatch_server.store.team.tokens import Token

NO_SUCH_RUN = problem(404, "No run has this id, or it is outside the token's projects")


def run_or_404(connection: sa.Connection, run_id: str, viewer: Token | None = None) -> Run:
    """Give ``viewer`` where ``check_project`` does not look: in a query, and on a websocket."""
    run = find_run(connection, run_id) if re.match(ID_PATTERN, run_id) else None
    if run is None or (viewer is not None and not viewer.covers(run.project)):
        raise HTTPException(404, "no such run")
    return run


def attempt_or_404(connection: sa.Connection, run: Run, number: int | None) -> Attempt | None:
    """By default the latest; None before any rank has reported."""
    attempts = attempts_of(connection, run.key)
    if number is None:
        return attempts[-1] if attempts else None
    if not 0 <= number < len(attempts):
        raise HTTPException(404, "no such attempt")
    return attempts[number]
