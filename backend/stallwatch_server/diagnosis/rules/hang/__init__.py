"""Hang or pause? Follow the waiting ranks to those they wait for, and judge only those."""

from __future__ import annotations

import dataclasses

from stallwatch._core import limits
from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.rule import Hold, Rule, Verdict
from stallwatch_server.diagnosis.rules.hang import deadlock, mismatch, missing, pause, stuck
from stallwatch_server.diagnosis.rules.hang.scene import Scene
from stallwatch_server.diagnosis.run_state import outcome
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Snapshot

_CLEAR_S, _MOVING_S, _BETWEEN_STEPS_S = 10.0, 3.0, 1.0
# The most telling explanation first: one incident is one finding.
_EXPLANATIONS = (
    mismatch.mismatch,
    stuck.frozen,
    missing.rank_left,
    stuck.stuck,
    missing.never_called,
    missing.never_heard,
    deadlock.everyone_waits,
)


def explain(scene: Scene) -> Finding | None:
    return next(filter(None, (explanation(scene) for explanation in _EXPLANATIONS)), None)


def judge(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Verdict:
    if snapshot.is_being_ended and not snapshot.superseded:
        return None  # the ranks are leaving one by one, which is neither a new hang nor a recovery
    whole, worlds = Scene(snapshot, now, thresholds), snapshot.worlds()
    scenes = [Scene(w, now, thresholds, whole.turns) if w.whole else whole for w in worlds]
    if whole.is_suspended:
        names = [str(world.first_rank or "") for world in worlds]
        return [Hold(kind + name) for name in names for kind in ("", "pause")]  # it mends neither
    if not snapshot.has_roles:
        return _judge_world(scenes[0])
    found: list[Finding] = []
    held: list[Hold] = []
    for scene in scenes:
        first_rank = scene.snapshot.first_rank
        verdict, name = _judge_world(scene), str(first_rank or "")
        if first_rank in snapshot.successors and not snapshot.superseded:
            verdict = [] if _runs_again(first_rank, snapshot) else None
        if verdict is None:
            held.append(Hold(name))
        found += [dataclasses.replace(f, incident=f.incident + name) for f in verdict or ()]
    hangs = [finding for finding in found if finding.kind == "hang"]
    if hangs:  # the other roles fall silent too, once their turn fails to come
        found = [hang for hang in hangs if not _may_only_follow(hang, snapshot)] or hangs
    elif whole.turns.standstill:
        whole.waits = [wait for scene in scenes for wait in scene.waits]
        found = [stuck.standstill(whole)]
    return [*found, *(hold for hold in held if all(f.incident != hold.incident for f in found))]


def _runs_again(first_rank: int, snapshot: Snapshot) -> bool:
    return any(rank.status.step for rank in snapshot.successors.get(first_rank, ()))


def _may_only_follow(hang: Finding, snapshot: Snapshot) -> bool:
    culprits = (snapshot.by_rank.get(s.rank) for s in hang.suspects if s.rank is not None)
    is_silence = hang.cause in ("stuck_rank", "data_loader")
    return is_silence and all(p and limits.may_await_its_turn(p.status) for p in culprits)


def _judge_world(scene: Scene) -> list[Finding] | None:
    snapshot = scene.snapshot
    # Handlers may turn the signal of --on-hang kill into a clean exit, so the launchers count too.
    ended = [*scene.ended, *(launcher for launcher in snapshot.launchers if launcher.has_ended)]
    all_accounted_for = not scene.unheard and all(outcome(p) == "finished" for p in ended)
    if not scene.heard:
        return [] if snapshot.superseded or all_accounted_for else None
    if scene.is_suspended:
        return None
    if scene.is_stalled:
        if (hang := explain(scene)) is not None:
            return [hang]
        return pause.pauses(scene) if all_accounted_for else None
    return []


def has_recovered(finding: Finding, snapshot: Snapshot) -> bool:
    """Ranks also stir when they are being ended, so without a step the all-clear waits longer."""
    counts = finding.evidence.get("counts", ())
    steps = {rank: row["steps"] for row in counts for rank in row["ranks"]}
    stuck = [suspect.rank for suspect in finding.suspects if suspect.rank in steps] or steps
    ranks = [rank for rank in snapshot.ranks if rank.rank in stuck]
    return bool(ranks) and all(
        rank.status.step > steps[rank.rank] or _runs_again(rank.first_rank, snapshot)
        for rank in ranks
    )


def _relapse_s(finding: Finding, snapshot: Snapshot) -> float:
    """A few steps and another standstill deserve no all-clear that is false as it arrives."""
    if finding.kind != "hang":
        return 0.0
    stands_still = any(
        rank.status.since_step_s > max(_BETWEEN_STEPS_S, 2 * rank.status.slowest_s.get("step", 0))
        for rank in snapshot.ranks
        if not rank.has_ended
    )
    return _CLEAR_S if stands_still else _MOVING_S


RULE = Rule(
    "hang", judge, _CLEAR_S, is_prompt=True, has_recovered=has_recovered, relapse_s=_relapse_s
)
