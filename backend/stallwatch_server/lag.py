"""How far the server's work lags behind the jobs."""

from __future__ import annotations

from collections import deque

from stallwatch._core.wording import duration
from stallwatch_server.store.writer import Writer

USUAL_WAIT_S = 1.0  # from a batch's arrival to its commit; the rules allow for this much
REMEMBERED_S = 5.0  # a wait that has ended says how long the next may be


class Lag:
    def __init__(self, writer: Writer) -> None:
        self.judged_until: float | None = None  # when the run that has waited longest fell due
        self.hurried_until = 0.0  # a very large run may be hanging, and upkeep should wait
        self.loop_due_at: float | None = None  # when the event loop should next come round
        self.behind_s: float | None = None  # the worst of the episode, while people are told of one
        self._writer = writer
        self._waits: deque[tuple[float, float]] = deque()  # when, and how long; the longest first
        self._heard_until = 0.0

    @property
    def notice(self) -> str | None:
        """For the pages and `stallwatch status`."""
        if self.behind_s is None:
            return None
        return (
            f"The server is behind, by up to {duration(self.behind_s)}: what you see may be out "
            "of date, and alerts may be late. Hangs are judged first."
        )

    def seconds(self, now: float) -> float:
        """Of the slowest part: reading, storing or judging."""
        return max(self.storing_s(now), now - (self.judged_until or now))

    def unheard_s(self, now: float) -> float:
        """For how much of the time up to ``now`` a job's word may still wait to be stored.

        The moment that this leaves never moves back: a rank that counts as silent stays so until
        it speaks.
        """
        wait_s, waits = self.storing_s(now), self._waits
        while waits and waits[-1][1] <= wait_s:
            waits.pop()
        waits.append((now, wait_s))
        while now - waits[0][0] > REMEMBERED_S:
            waits.popleft()
        # A batch waits for its connection's previous write, and then for its own.
        unheard_s = 2 * max(waits[0][1] - USUAL_WAIT_S, 0.0)
        self._heard_until = max(self._heard_until, now - unheard_s)
        return now - self._heard_until

    def storing_s(self, now: float) -> float:
        return self._writer.waited_s + max(now - (self.loop_due_at or now), 0.0)
