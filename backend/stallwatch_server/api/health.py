"""Whether this server can do its work, for load balancers and Docker."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from stallwatch import __version__
from stallwatch_server import clock

router = APIRouter()

UNHEALTHY_AFTER_S = 30.0


class Health(BaseModel):
    status: str
    failing_rules: list[str]
    lag_s: float
    version: str
    damage: str | None


@router.get("/healthz", responses={503: {"model": Health}})
async def health(request: Request, response: Response) -> Health:
    """Needs no token. Answers 503 while writes to the database fail, or hang for 30 s."""
    # Not through `Server`: a probe must not keep an idle local server alive.
    server = request.app.state.services
    failing = sorted(server.judge.failing_rules)
    status = "some rules fail" if failing else "ok"  # still 200: a restart would not mend them
    if server.lag.behind_s is not None:  # nor this
        status = "behind"
    if server.writer.is_failing or clock.now() - server.presence.checked_in_at > UNHEALTHY_AFTER_S:
        response.status_code, status = 503, "the database takes no writes"
    lag_s = round(server.lag.seconds(clock.now()), 1)
    damage = server.writer.damage if server.writer.is_failing else None
    return Health(
        status=status, failing_rules=failing, lag_s=lag_s, version=__version__, damage=damage
    )
