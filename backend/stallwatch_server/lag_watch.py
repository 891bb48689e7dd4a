"""Tells people, once for each episode, that the server is behind and that it has caught up."""

from __future__ import annotations

import logging
from concurrent.futures import Future

from stallwatch._core.wording import duration
from stallwatch_server import clock
from stallwatch_server.lag import Lag
from stallwatch_server.store.records.server_alerts import tell_whether_behind
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

INTERVAL_S = 1.0
_CHECKS_TO_FALL_BEHIND = 3  # counted, so that waking from a suspension is no episode
_CATCH_UP_FACTOR = 3  # an episode ends after this many times the limit without much lag
_ADVICE = (
    "Hangs are still judged first. Give the server more CPU or a faster disk, or share the runs "
    "among several servers on PostgreSQL."
)


class LagWatch:
    def __init__(self, lag: Lag, writer: Writer, name: str, limit_s: float) -> None:
        self._lag, self._writer, self._name, self._limit_s = lag, writer, name, limit_s
        self._late_checks = 0
        self._late_at = clock.now()  # an episode may have begun before a restart
        self._worst_s = 0.0
        self._told: bool | None = None

    def check(self, now: float) -> None:
        lag, lag_s = self._lag, self._lag.seconds(now)
        if self._writer.is_failing:  # an outage, which /healthz and the log tell of
            self._late_checks = 0
            return
        self._late_checks = self._late_checks + 1 if lag_s >= self._limit_s else 0
        if lag_s >= self._limit_s / 2:
            self._late_at = now
        if self._late_checks >= _CHECKS_TO_FALL_BEHIND:
            self._worst_s = max(self._worst_s, lag_s)
            lag.behind_s = self._worst_s
            self._tell(True, f"Its work is {duration(lag_s)} late. {_ADVICE}", now)
        elif now - self._late_at >= _CATCH_UP_FACTOR * self._limit_s:
            worst = f"It was up to {duration(self._worst_s)} late. " if self._worst_s else ""
            lag.behind_s, self._worst_s = None, 0.0
            self._tell(False, f"{worst}Verdicts and alerts are on time again.", now)

    def _tell(self, is_behind: bool, detail: str, now: float) -> None:
        """Does not wait for the write: the lag must still be followed while the writer is stuck."""
        if is_behind == self._told:
            return
        if is_behind or self._told:
            log.warning("the server %s. %s", "is behind" if is_behind else "has caught up", detail)
        self._told = is_behind
        written = self._writer.submit(
            lambda c: tell_whether_behind(c, self._name, is_behind, detail, now)
        )
        written.add_done_callback(self._retry_if_failed)

    def _retry_if_failed(self, written: Future[None]) -> None:
        if written.exception() is not None:
            self._told = None
