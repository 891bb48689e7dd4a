"""Which of the alerts that wait for a destination make its next message."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from stallwatch_server.run_states import ENDED
from stallwatch_server.store.records.outlines import Outline

SHARED_FROM = 4  # runs with one cause
# A cause that strikes many runs is found in them one by one, so its message waits for a lull.
FIRST_LULL_S, LULL_S, LONGEST_GATHERING_S = 3.0, 6.0, 30.0
DIGEST_FROM, CRITICAL_DIGEST_FROM, DIGEST_LINES = 4, 10, 8
BUSY_WAIT_S = 30.0


class _Urgency(IntEnum):
    STALLED = 0  # a hang costs GPU time for as long as nobody knows, and a late server hides it
    CRITICAL = 1
    WARNING = 2
    OVER = 3


@dataclass(frozen=True)
class Habits:
    """What suits the destination just now."""

    shares: bool = False  # one message may tell of one cause in many runs
    gathers: bool = False  # there are enough runs for that to be worth a wait
    digests: bool = False  # one message may list unrelated alerts
    is_busy: bool = False  # it has had many messages of late


@dataclass(frozen=True)
class Batch:
    alerts: Sequence[Outline]
    is_digest: bool = False

    @property
    def keys(self) -> list[int]:
        return [alert.key for alert in self.alerts]


def next_batch(waiting: Sequence[Outline], habits: Habits, now: float) -> Batch | None:
    by_cause: dict[Hashable, list[Outline]] = defaultdict(list)
    for alert in _in_turn(waiting):
        by_cause[alert.event, alert.replies_to, _cause(alert)].append(alert)
    ready: list[tuple[_Urgency, bool, int, list[Outline]]] = []
    for group in by_cause.values():
        is_shared = _run_count(group) >= SHARED_FROM
        if habits.gathers and _may_grow(group, now):
            continue
        for part in [group] if is_shared and habits.shares else ([alert] for alert in group):
            ready.append((min(map(_urgency, part)), is_shared, part[0].key, part))
    ready.sort(key=lambda entry: entry[:3])
    lone = [part[0] for urgency, _, _, part in ready if len(part) == 1 and urgency]
    for urgency, _, _, part in ready:
        if len(part) > 1 or urgency is _Urgency.STALLED or not habits.digests:
            return Batch(part)
        if batch := _alone_or_in_digest(lone, habits.is_busy, now):
            return batch
    return None


def _in_turn(waiting: Sequence[Outline]) -> Iterator[Outline]:
    """An incident's words keep their order, and a run's end follows all else about it."""
    matters, run_keys = set(), set()
    for alert in waiting:
        matter = alert.run_key, alert.finding_key, alert.server
        if matter not in matters and not (alert.event in ENDED and alert.run_key in run_keys):
            yield alert
        matters.add(matter)
        run_keys.add(alert.run_key)


def _cause(alert: Outline) -> Hashable:
    if alert.kind is None and alert.server is None:
        return alert.detail  # a revoked token is not an outage
    if alert.kind != "crash":
        place = (alert.location["file"], alert.location["line"]) if alert.location else None
        return alert.server, alert.kind, alert.cause, place, alert.closed_as
    _, raised, error = (alert.title or "").partition(" raised ")
    # One error reads a little differently in each run, in its numbers and its paths.
    words = re.sub(r"\S*[\d/]\S*", "", error) if raised and alert.cause == "exception" else None
    return alert.kind, alert.cause, words, alert.closed_as


def _run_count(group: Sequence[Outline]) -> int:
    return len({alert.run_key for alert in group})


def _urgency(alert: Outline) -> _Urgency:
    if alert.kind == "hang" or alert.server is not None:
        return _Urgency.STALLED
    if not alert.is_alarm:
        return _Urgency.OVER
    return _Urgency.CRITICAL if alert.severity == "critical" else _Urgency.WARNING


def _may_grow(group: Sequence[Outline], now: float) -> bool:
    run_count, times = _run_count(group), [alert.created_at for alert in group]
    if _urgency(group[0]) is _Urgency.STALLED and run_count < SHARED_FROM:
        return False
    lull_s = FIRST_LULL_S if run_count == 1 else LULL_S
    return now - max(times) < lull_s and now - min(times) < LONGEST_GATHERING_S


def _alone_or_in_digest(lone: Sequence[Outline], is_busy: bool, now: float) -> Batch | None:
    """``lone`` has the most urgent first."""
    critical = sum(_urgency(alert) is _Urgency.CRITICAL for alert in lone)
    if critical:
        folds = critical >= CRITICAL_DIGEST_FROM
    elif is_busy and now - min(alert.created_at for alert in lone) < BUSY_WAIT_S:
        return None
    else:
        folds = len(lone) >= (2 if is_busy else DIGEST_FROM)
    return Batch(lone[:DIGEST_LINES], is_digest=True) if folds else Batch(lone[:1])
