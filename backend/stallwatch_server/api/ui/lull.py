"""Why a live run cannot be called healthy at this moment, though no finding says so."""

from __future__ import annotations

from stallwatch._core.unreached import describe, in_the_end
from stallwatch._core.wording import duration
from stallwatch_server.api.replies import Verdict
from stallwatch_server.diagnosis.run_state import is_suspended
from stallwatch_server.snapshot import Snapshot

_MIN_LULL_S = 5.0
_NO_STEP = Verdict(tone="neutral", title="Starting up: no step has finished yet")
NO_RANK = Verdict(
    tone="neutral",
    title="The ranks have ended, and the command goes on",
    advice="It may be about to end, or to start them again.",
)


class Unmonitored(Verdict):
    """It holds after the job has finished, too."""


def _without_ranks(snapshot: Snapshot) -> Verdict:
    told = (launcher.facts.unreached for launcher in reversed(snapshot.launchers))
    unreached = next(filter(None, told), None)
    has_ended = bool(snapshot.launchers) and all(each.has_ended for each in snapshot.launchers)
    if has_ended:
        unreached = in_the_end(unreached)
    if unreached is None:
        return _NO_STEP
    title, advice = describe(unreached, has_ended)
    may_yet_start = not has_ended and unreached.reason in ("no_python", "nodes")
    return Unmonitored(tone="neutral" if may_yet_start else "warning", title=title, advice=advice)


def lull_of(snapshot: Snapshot, now: float) -> Verdict | None:
    """None while steps are seen to come. A lull may well be harmless."""
    live = [rank for rank in snapshot.ranks if not rank.has_ended]
    if not live:
        return NO_RANK if snapshot.ranks else _without_ranks(snapshot)
    if is_suspended(snapshot, now):
        advice = "It goes on when it is resumed: by `fg`, `kill -CONT` or `scontrol resume`."
        title = "Paused: the job is suspended"
        return Verdict(tone="neutral", title=title, advice=advice, is_paused=True)
    if (silent_s := now - max(rank.heard_at for rank in live)) > live[0].fresh_s:
        advice = "It may be suspended, or its reports may be late."
        return Verdict(tone="neutral", title=f"No word for {duration(silent_s)}", advice=advice)
    if not any(rank.status.step for rank in snapshot.ranks):
        return _NO_STEP
    # The last status of a frozen rank stands still, and its time does not.
    since_s = min(
        rank.status.since_step_s + now - rank.received_at.get("status", now) for rank in live
    )
    slowest_s = max(rank.status.slowest_s.get("step", 0.0) for rank in live)
    if since_s <= max(_MIN_LULL_S, 2 * slowest_s):
        return None
    advice = "That may be a checkpoint or an evaluation. The stacks show where each rank is."
    title = f"No step has finished for {duration(since_s)}"
    return Verdict(tone="neutral", title=title, advice=advice)
