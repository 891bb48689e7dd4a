"""What a page needs to know about whoever is looking at it."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Request

from stallwatch._core.addresses import is_loopback
from stallwatch_server import first_job
from stallwatch_server.access import Viewer
from stallwatch_server.api.replies import Reply
from stallwatch_server.services import Server, Services

router = APIRouter(prefix="/api/ui", include_in_schema=False)


class SignedIn(Reply):
    name: str | None  # None on a server without sign-in
    role: str
    projects: list[str] | None  # None for all
    is_admin: bool
    is_server_admin: bool
    public_url: str | None  # where it is known to serve others better than a loopback address
    job_variables: str  # go before a job's command
    token_command: str | None  # only for whoever may be running the server


@router.get("/viewer")
def who_is_looking(request: Request, server: Server, viewer: Viewer) -> SignedIn:
    has_tokens = server.settings.needs_sign_in
    return SignedIn(
        name=viewer.name if has_tokens else None,
        role=viewer.role,
        projects=None if viewer.projects is None else sorted(viewer.projects),
        is_admin=viewer.is_admin,
        is_server_admin=viewer.is_server_admin,
        public_url=request.app.state.public_url if _has_better_address(request, server) else None,
        job_variables=first_job.variables(
            first_job.ASK_UNLESS_SET if has_tokens else None, viewer.projects
        ),
        token_command=_token_command(server) if has_tokens and viewer.is_server_admin else None,
    )


def _has_better_address(request: Request, server: Services) -> bool:
    """Not through a container's published port: its own address may be out of anyone's reach."""
    if server.settings.public_url is not None:
        return True
    arrived_at = request.scope["server"][0].removeprefix("::ffff:")
    return is_loopback(arrived_at) and not is_loopback(server.settings.host)


def _token_command(server: Services) -> str:
    if server.settings.db is None:
        return first_job.token_command(None)
    place = str(server.database)  # without its password
    is_file = not server.database.has_parallel_writers
    return first_job.token_command(f"sqlite:///{Path(place).absolute()}" if is_file else place)
