"""Two runs side by side."""

from __future__ import annotations

from fastapi import APIRouter

from stallwatch_server.access import Viewer
from stallwatch_server.api.compare import losses, setup, speed
from stallwatch_server.api.compare.replies import ComparedRun, Comparison
from stallwatch_server.api.compare.side import Side, load_side
from stallwatch_server.api.lookup import run_or_404
from stallwatch_server.api.replies import Run
from stallwatch_server.services import Server

router = APIRouter(prefix="/api/ui")


@router.get("/compare")
def compare_runs(
    server: Server,
    viewer: Viewer,
    a: str,
    b: str,
    attempt_a: int | None = None,
    attempt_b: int | None = None,
) -> Comparison:
    """By default of each run's latest attempt that got going."""
    with server.database.read() as connection:
        sides = []
        for letter, run_id, attempt in (("A", a, attempt_a), ("B", b, attempt_b)):
            run = run_or_404(connection, run_id, viewer)
            sides.append(load_side(connection, letter, run, attempt))
        first, second = sides
        first_loss, second_loss = losses.find_losses(connection, first, second)
        differences = list(setup.differences(first, second))
        return Comparison(
            a=_describe(first, first_loss),
            b=_describe(second, second_loss),
            speed=speed.judge_speed(first, second),
            measures=list(speed.measures(first, second)),
            losses=list(losses.at_same_steps(first_loss, second_loss)),
            differences=differences,
            setup_note=setup.setup_note(first, second, differences),
        )


def _describe(side: Side, loss: losses.Loss | None) -> ComparedRun:
    first_step, last_step = side.steps or (None, None)
    return ComparedRun(
        run=Run.model_validate(side.run),
        attempt=side.attempt.number if side.attempt else None,
        attempts=side.attempts,
        first_step=first_step,
        last_step=last_step,
        basis=speed.basis(side),
        step_ms=side.pace.step_ms if side.pace else None,
        phases=side.phases,
        loss=loss.curve() if loss else None,
    )
