"""How far the server's work lags behind the jobs, and whether people should know."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stallwatch_server.store.writer import Writer

USUAL_WAIT_S = 1.0  # from a batch's arrival to its commit; the rules allow for this much
REMEMBERED_S = 5.0  # a wait that has ended says how long the next may be
CHECK_INTERVAL_S = 1.0
CHECKS_TO_FALL_BEHIND = 3  # counted, so that waking from a suspension is no episode
CATCH_UP_FACTOR = 3


class Lag:
    def __init__(self, writer: Writer, behind_after_s: float) -> None:
        self.judged_until: float | None = None  # when the run that has waited longest fell due
        self.loop_due_at: float | None = None  # when the event loop should next come round
        self.behind_since: float | None = None
        self._writer, self._behind_after_s = writer, behind_after_s
        self._waits: deque[tuple[float, float]] = deque()  # when, and how long; the longest first
        self._heard_until = 0.0
        self._late_checks = 0
        self._late_at = 0.0

    def seconds(self, now: float) -> float:
        """Of the slowest part: reading, storing or judging."""
        return max(self._storing_s(now), now - (self.judged_until or now))

    def unheard_s(self, now: float) -> float:
        """For how much of the time up to ``now`` a job's word may still wait to be stored.

        The moment that this leaves never moves back: a rank that counts as silent stays so until
        it speaks.
        """
        wait_s, waits = self._storing_s(now), self._waits
        while waits and waits[-1][1] <= wait_s:
            waits.pop()
        waits.append((now, wait_s))
        while now - waits[0][0] > REMEMBERED_S:
            waits.popleft()
        # A batch waits for its connection's previous write, and then for its own.
        unheard_s = 2 * max(waits[0][1] - USUAL_WAIT_S, 0.0)
        self._heard_until = max(self._heard_until, now - unheard_s)
        return now - self._heard_until

    def is_behind(self, now: float) -> bool:
        """Call once a second. An episode ends only after a good while without much lag."""
        lag_s, limit_s = self.seconds(now), self._behind_after_s
        self._late_checks = self._late_checks + 1 if lag_s >= limit_s else 0
        if lag_s >= limit_s / 2:
            self._late_at = now
        if self.behind_since is None:
            return self._late_checks >= CHECKS_TO_FALL_BEHIND
        return now - self._late_at < CATCH_UP_FACTOR * limit_s

    def _storing_s(self, now: float) -> float:
        return self._writer.waited_s + max(now - (self.loop_due_at or now), 0.0)
