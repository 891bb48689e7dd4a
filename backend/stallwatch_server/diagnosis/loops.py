"""Follows a run's failures across its attempts, in the transaction that stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from stallwatch._core.findings import Closing, Finding
from stallwatch_server import incident
from stallwatch_server.diagnosis.lifecycle import restart_loop
from stallwatch_server.diagnosis.lifecycle.restart_loop import ATTEMPTS, FailedAttempt, signature
from stallwatch_server.incident import Change
from stallwatch_server.run_states import RunState
from stallwatch_server.store.records import findings, restarts, telling
from stallwatch_server.store.records.runs import Attempt
from stallwatch_server.store.records.snapshots import load_snapshot

_ENDS: dict[RunState, Closing] = {"stopped": "stopped", "no_contact": "lost"}
REQUEUE_S = 300.0  # a job that has failed may yet be started again, and go on with its loop


class Loops:
    """A run has at most one open restart loop, which belongs to none of its attempts."""

    def __init__(
        self,
        connection: sa.Connection,
        run_key: int,
        attempts: Sequence[Attempt],
        now: float,
        may_alarm: bool,
    ) -> None:
        self._connection, self._run_key, self._attempts = connection, run_key, attempts
        self._now, self._may_alarm = now, may_alarm
        self._loop = restarts.open_loop(connection, run_key) if len(attempts) >= ATTEMPTS else None
        keys = restarts.attempts_in_loop(connection, run_key, self._loop) if self._loop else []
        self._members = [attempt for attempt in attempts if attempt.key in keys]

    def absorb(self, attempt_key: int | None, change: Change) -> Change:
        """The change, without its alarm if the loop speaks for it."""
        failure = change.finding
        self._drop_if_outdated()
        is_member = any(member.key == attempt_key for member in self._members)
        if self._loop and is_member and (failure.kind, failure.closed_as) == ("hang", "recovered"):
            self._close(self._loop, incident.Cleared())  # that attempt has not ended in it
        is_failure = failure.state == "open" and restart_loop.can_repeat(failure)
        attempt = next((a for a in self._attempts[ATTEMPTS - 1 :] if a.key == attempt_key), None)
        if not is_failure or attempt is None:
            return change
        # A member's second failure, such as the timeout that ends its hang, is no news either.
        alike = [] if attempt in self._members else self._extend(attempt, failure)
        if self._loop is None or attempt not in self._members:
            return change
        findings.save(self._connection, self._run_key, attempt.key, failure)
        restarts.join_loop(self._connection, self._loop, [*alike, failure])
        return replace(change, alert=None) if change.alert == "opened" else change

    def follow(self, state: RunState, heard_at: float, has_settled: bool) -> bool:
        """Closes the loop once the job is past it, or has given up. True while it goes on."""
        self._drop_if_outdated()
        if (loop := self._loop) is None or loop.closed_as is not None:
            return False
        latest = self._attempts[-1]
        is_past = state == "finished" or restart_loop.is_past(loop, latest.steps)
        if is_past and latest not in self._members:
            self._close(loop, incident.Cleared())
            return False
        if not has_settled or (state == "failed" and self._now - heard_at < REQUEUE_S):
            return True
        end = incident.Ended(_ENDS.get(state, "failed"), heard_at, stands=True)
        self._record(incident.advance(loop, end, self._now))
        return False

    def _drop_if_outdated(self) -> None:
        """A loop whose job gave up says nothing about a later go at it."""
        loop = self._loop
        if loop and loop.closed_at is not None and self._attempts[-1].started_at > loop.closed_at:
            self._close(loop, incident.Cleared())

    def _extend(self, attempt: Attempt, failure: Finding) -> list[Finding]:
        """Opens, lengthens or closes the loop. Returns the earlier failures that belong to it."""
        loop = self._loop
        if loop and signature(failure) != loop.incident:
            if all(attempt.key > member.key for member in self._members):
                self._close(loop, incident.Ended("failed", self._now))
            return []
        earlier = (self._members if loop else self._attempts[: attempt.number])[1 - ATTEMPTS :]
        alike = [(one, own) for one in earlier if (own := self._alike(one, failure))]
        if loop is None and len(alike) < len(earlier):
            return []
        failed = [self._failed(*pair) for pair in (*alike, (attempt, failure))]
        if not restart_loop.is_loop(failed):
            if loop is not None:
                self._close(loop, incident.Ended("failed", self._now))
            return []
        self._members = [*(self._members or earlier), attempt]
        seen = restart_loop.describe(failed, len(self._members))
        if loop is None:
            opened = incident.begin(seen, self._now)
            self._record(opened if self._may_alarm else Change(opened.finding))
        else:
            self._record(incident.advance(loop, incident.Seen(seen), self._now))
        return [own for _, own in alike]

    def _alike(self, attempt: Attempt, failure: Finding) -> Finding | None:
        """Those of a loop that has closed count toward no new one."""
        wanted = (self._loop.id if self._loop else None, signature(failure))
        own = restarts.failures_of(self._connection, attempt.key)
        return next((one for one in own if (one.loop_id, signature(one)) == wanted), None)

    def _failed(self, attempt: Attempt, failure: Finding) -> FailedAttempt:
        ranks = load_snapshot(self._connection, attempt, []).ranks
        counts = [rank.facts.resumed_from_step for rank in ranks]
        resumed = max((count for count in counts if count is not None), default=None)
        return FailedAttempt(failure, attempt.steps, resumed)

    def _close(self, loop: Finding, event: incident.Event) -> None:
        self._record(incident.advance(loop, event, self._now))
        self._loop, self._members = None, []

    def _record(self, change: Change | None) -> None:
        if change is not None:
            telling.record(self._connection, self._run_key, None, change, self._now)
            self._loop = change.finding
