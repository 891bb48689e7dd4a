"""A loss that turned NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stallwatch._core import wire
from stallwatch._core.columns import LoggedName
from stallwatch._core.findings import Finding, Severity
from stallwatch._core.losses import LOSS, has_passed, is_loss
from stallwatch._core.wording import numbered
from stallwatch_server.diagnosis.rule import Rule, Verdict
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Process, Snapshot

SHOWN_S = 10.0  # or one that passes between two reports would never be seen
LASTING_VALUES = 3
_ADVICE = (
    "Inspect that step's batch, and rerun it from the last checkpoint under "
    "torch.autograd.detect_anomaly(). Common causes are too high a learning rate, a "
    "float16 overflow, log(0), and a batch with no valid target."
)


class _Spell(NamedTuple):
    name: str
    rank: Process
    seen: wire.NonFinite


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    spells = [spell for spell in _spells(snapshot) if not _is_over(spell)]
    if not spells:
        return []
    # The loss that trains the model matters most, and the others mostly follow from it.
    name = min(spells, key=lambda s: (s.name != LOSS, s.seen.first_step, s.name)).name
    spells = [spell for spell in spells if spell.name == name]
    step = min(spell.seen.first_step for spell in spells)
    affected = {spell.rank.rank for spell in spells}
    # It spreads within a step, so a rank whose report is still on its way may have been first.
    if any(
        rank.rank not in affected and rank.status.step <= step and _reports(rank, now)
        for rank in snapshot.ranks
    ):
        return None
    first = [spell.rank for spell in spells if spell.seen.first_step == step]
    # If only one rank has this loss, or it is averaged over all, no rank stands out.
    named = bool(_ranks_with(snapshot, name) - {rank.rank for rank in first}) or (
        len(first) < len(affected)
    )
    where = f", first on {numbered('rank', (rank.rank for rank in first))}" if named else ""
    is_finite_again = not any(spell.seen.in_a_row for spell in spells)
    what = "The loss" if name == LOSS else f"The logged {name}"
    return [
        Finding(
            kind="numerics",
            cause="non_finite_loss",
            severity=_severity(snapshot, spells),
            title=f"{what} turned NaN or infinite at step {step}{where}"
            + ("; it is finite again" if is_finite_again else ""),
            advice=_ADVICE,
            evidence={"step": step, "name": name, "ranks_affected": len(affected)},
            suspects=[snapshot.suspect(rank) for rank in first] if named else [],
        )
    ]


def _spells(snapshot: Snapshot) -> Iterator[_Spell]:
    """Only of losses: under mixed precision, an infinite gradient norm is routine."""
    for rank in snapshot.ranks:
        for name, step in rank.status.first_non_finite.items():
            if is_loss(name):
                seen = rank.status.non_finite.get(name) or _from_rows(snapshot, rank, name, step)
                yield _Spell(name, rank, seen)


def _from_rows(snapshot: Snapshot, rank: Process, name: str, step: int) -> wire.NonFinite:
    """An older agent reports only the first step."""
    window = snapshot.windows.get("logged")
    if window is None or (row := window.row_of.get(str(rank.rank))) is None:
        return wire.NonFinite(step, step, in_a_row=LASTING_VALUES)
    logged = np.isfinite(window.column("time")[row]) & (window.x > step)
    is_finite = np.isfinite(window.column(LoggedName(name))[row][logged])
    last_step = int(window.x[logged][~is_finite].max(initial=step))
    finite_since = int((window.x[logged] > last_step).sum())
    return wire.NonFinite(
        step, last_step, SHOWN_S, 0 if finite_since else LASTING_VALUES, finite_since
    )


def _is_over(spell: _Spell) -> bool:
    seen, rank = spell.seen, spell.rank
    steps = rank.status.step - seen.last_step
    return has_passed(seen.finite_since, steps) and (seen.ago_s >= SHOWN_S or rank.has_ended)


def _severity(snapshot: Snapshot, spells: list[_Spell]) -> Severity:
    if any(s.seen.in_a_row >= (1 if s.rank.has_ended else LASTING_VALUES) for s in spells):
        # Where the training's own loss is still finite, the weights are too.
        return (
            "critical" if spells[0].name == LOSS or not _ranks_with(snapshot, LOSS) else "warning"
        )
    # A job that meets such a batch now and then is told once.
    latest = [spell.seen for spell in _spells(snapshot) if spell.name == spells[0].name]
    step = min(spell.seen.first_step for spell in spells)
    return "info" if any(one.number > 1 or one.last_step < step for one in latest) else "warning"


def _ranks_with(snapshot: Snapshot, name: str) -> set[int]:
    if (window := snapshot.windows.get("logged")) is None:
        return set()
    rows = np.flatnonzero(~np.isnan(window.column(LoggedName(name))).all(axis=1))
    return {int(window.lanes[row]) for row in rows.tolist()}


def _reports(rank: Process, now: float) -> bool:
    return not rank.has_ended and rank.is_fresh("status", now) and rank.status.since_step_s < 5


RULE = Rule("non_finite_loss", judge, is_prompt=True)
