"""Applies the rules to every watched run, and stores what they find."""

from __future__ import annotations

import logging
import math
import sys
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sqlalchemy as sa

from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.engine import apply_rules
from stallwatch_server.diagnosis.hang_orders import HangOrders
from stallwatch_server.diagnosis.lifecycle.course import failed_start, sequel_of
from stallwatch_server.diagnosis.loops import Loops
from stallwatch_server.diagnosis.run_state import (
    GIVE_UP_S,
    is_over,
    is_suspended,
    run_state,
    silence_limit_s,
)
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.incident import Change
from stallwatch_server.run_states import ENDED, RunState
from stallwatch_server.snapshot import Question, Snapshot
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import faults, findings, requests, runs, telling
from stallwatch_server.store.records.runs import Attempt, Run, Watched
from stallwatch_server.store.records.snapshots import load_launchers, load_snapshot
from stallwatch_server.store.team.presence import Presence
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

SETTLE_S = 10.0  # after the end, a witness's or a launcher's last word may still come
RECONNECT_S = 10.0  # after an outage, agents come back one by one
ALL_RULES = "all"  # in place of a rule's name, where the run could not be judged at all


@dataclass
class _Judgement:
    run: Run
    state: RunState
    earlier_verdicts: int | None
    failed_rules: set[str] = field(default_factory=set)
    sound_rules: set[str] = field(default_factory=lambda: {ALL_RULES})
    out_of_contact: bool | None = None  # None while it is too early to tell
    changes: list[tuple[int | None, Change]] = field(default_factory=list)
    question: tuple[Attempt, Question] | None = None
    hangs: HangOrders = field(default_factory=HangOrders)
    settled_attempts: list[int] = field(default_factory=list)
    settled: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    is_live: bool = True  # or else replayed
    is_stalled: bool = False


class Judged(NamedTuple):
    run: Run | Watched
    stored: Future[None] | None
    is_stalled: bool  # it hangs, or may be about to


class Judge:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        thresholds: Thresholds,
        started_at: float,
        presence: Presence | None = None,
    ) -> None:
        self._presence = presence
        self._database = database
        self._writer = writer
        self._thresholds = thresholds
        self._started_at = started_at
        self.failing_rules: Counter[str] = Counter()  # on how many watched runs
        self._logged_failures: set[str] = set()

    def own_runs(self) -> list[Watched]:
        """The watched runs that fall to this server."""
        with self._database.read() as connection:
            watched = runs.watched_briefly(connection)
            self.failing_rules = Counter(runs.failing_rules(connection))
        return [run for run in watched if not self._presence or self._presence.is_mine(run.id)]

    def judge_all(self, now: float) -> None:
        """At one moment. A running server leaves the order and the pace to ``Rounds``."""
        self.await_stored([self.judge(run, now) for run in self.own_runs()])

    def judge(
        self, run: Run | Watched, now: float, unheard_s: float = 0.0, is_hasty: bool = False
    ) -> Judged:
        """The last ``unheard_s`` are no silence: what came in them may not be stored yet.

        A hasty judgement leaves out the rules that need time to be sure anyway.
        """
        since = self._presence.listening_since(now) if self._presence else self._started_at
        try:
            with self._database.read() as connection:
                current = runs.run_by_key(connection, run.key)
                judgement = current and self._judge(
                    connection, current, now, since, unheard_s, is_hasty
                )
            if judgement:
                return Judged(run, self._store(judgement, now), judgement.is_stalled)
        except sa.exc.OperationalError:
            raise
        except Exception:
            self._note_unjudged(run)
            return Judged(run, None, is_stalled=False)
        return Judged(run, None, is_stalled=True)  # for all that is known

    def await_stored(self, judged: list[Judged]) -> None:
        for run, stored, _ in judged:
            try:
                if stored is not None:
                    stored.result()
            except sa.exc.OperationalError:
                raise
            except Exception:
                self._note_unjudged(run)

    def judge_replayed(self, run_key: int, moment: float) -> None:
        """As of a moment in the past: it alarms nobody, and ends no job."""
        with self._database.read() as connection:
            run = runs.run_by_key(connection, run_key)
            judgement = run and self._judge(connection, run, moment, since=-math.inf)
        if judgement:
            has_ended = judgement.state in ENDED
            quiet = replace(
                judgement,
                state=judgement.state if has_ended else "no_contact",
                out_of_contact=False if has_ended else None,
                changes=[(key, _unless_alarming(change)) for key, change in judgement.changes],
                question=None,
                hangs=HangOrders(),
                settled=False,
                is_live=False,
            )
            self._store(quiet, moment).result()

    def _judge(
        self,
        connection: sa.Connection,
        run: Run,
        now: float,
        since: float,
        unheard_s: float = 0.0,
        is_hasty: bool = False,
    ) -> _Judgement | None:
        """Silence before ``since``, while this server was down, says nothing about the job."""
        judgement = _Judgement(run, run.state, runs.verdicts_so_far(connection, run.key))

        def failed(rule: str) -> None:
            if isinstance(sys.exc_info()[1], sa.exc.SQLAlchemyError):
                raise  # rules read their windows as they go, and are not at fault here
            judgement.failed_rules.add(rule)
            self._log_failure(f"the rule {rule}", run)

        launchers = load_launchers(connection, run.key)
        attempts = judgement.attempts = runs.attempts_of(connection, run.key)
        latest = attempts[-1] if attempts else None
        newest = load_snapshot(connection, latest, launchers)
        for attempt in (*(earlier for earlier in attempts[:-1] if earlier.watched), latest):
            key, snapshot, sequel = attempt.key if attempt else None, newest, None
            if attempt and attempt is not latest:
                snapshot = load_snapshot(connection, attempt, launchers, superseded=True)
                later = attempts[attempt.number + 1 :]
                ran_at = next((one.first_step_at or now for one in later if one.steps), None)
                sequel = sequel_of(
                    [a.started_at for a in later], ran_at, newest, now, self._thresholds
                )
            if now - since < RECONNECT_S and _is_reconnecting(snapshot, since):
                return None
            snapshot = snapshot.excusing(unheard_s, now)
            still_open = findings.open_findings(connection, run.key, key)
            heard_at = max((rank.heard_at for rank in snapshot.ranks), default=run.heard_at)
            silent_s = 0.0 if is_suspended(snapshot, now) else now - max(heard_at, since)
            changes = apply_rules(
                snapshot,
                still_open,
                now,
                self._thresholds,
                failed,
                judgement.sound_rules.add,
                sequel=sequel,
                silent_s=silent_s,
                is_hasty=is_hasty,
            )
            judgement.changes += [(key, change) for change in changes]
            if attempt and (question := _most_urgent_question(changes)):
                judgement.question = attempt, question
            over = is_over(snapshot, now, self._thresholds)
            standing = _open_after(still_open, changes)
            hang = None if over else next((f for f in standing if f.kind == "hang"), None)
            judgement.hangs.address(connection, snapshot, key, hang)
            judgement.is_stalled |= hang is not None or (snapshot.is_stalled and not over)
            awaits_sequel = sequel and any(f.kind == "crash" for f in standing)
            if over and key and now - heard_at > SETTLE_S and not awaits_sequel:
                judgement.settled_attempts.append(key)
        # A requeue's launcher starts before its ranks, and belongs to no attempt yet.
        seated = {launcher.id for launcher in snapshot.launchers}
        waiting = [p for p in launchers if not p.has_ended and p.id not in seated]
        if waiting and over:
            snapshot = Snapshot(0, [], waiting).excusing(unheard_s, now)
        elif over and latest and (remains := failed_start(snapshot, launchers)):
            snapshot, still_open = remains, findings.open_findings(connection, run.key, None)
            crashes = [finding for finding in still_open if finding.kind == "crash"]
            changes = apply_rules(remains, crashes, now, self._thresholds, failed)
            judgement.changes += [(None, change) for change in changes]
        state = run_state(snapshot, hang is not None, now, self._thresholds)
        if run.token_revoked_at is not None and state not in ENDED:  # no need to wait and see
            judgement.state, judgement.out_of_contact = "no_contact", True
        elif state != "no_contact":
            judgement.state, judgement.out_of_contact = state, False
        elif now - since > self._thresholds.no_contact_after:
            judgement.state = state
            heard_at = max((rank.heard_at for rank in snapshot.ranks), default=run.heard_at)
            if now - max(heard_at, since) > silence_limit_s(self._thresholds):
                judgement.out_of_contact = True
        silent_s = now - unheard_s - max(run.heard_at, since)
        judgement.settled = silent_s > (SETTLE_S if state in ENDED else GIVE_UP_S)
        return judgement

    def _store(self, judgement: _Judgement, now: float) -> Future[None]:
        run = judgement.run
        verdict = judgement.hangs.as_stored()

        def write(connection: sa.Connection) -> None:
            if runs.verdicts_so_far(connection, run.key) != judgement.earlier_verdicts:
                return  # deleted, merged, restarted or judged elsewhere since it was read
            loops = Loops(connection, run.key, judgement.attempts, now, judgement.is_live)
            for attempt_key, change in judgement.changes:
                told = loops.absorb(attempt_key, change)
                telling.record(connection, run.key, attempt_key, told, now)
            is_looping = loops.follow(judgement.state, run.heard_at, judgement.settled)
            if any(change.alert == "opened" for _, change in judgement.changes):
                faults.count_faults(connection, run.key)
            if judgement.question is not None:
                requests.make(connection, run.key, *judgement.question, now)
            silent = judgement.out_of_contact
            if silent is not None and runs.set_silence_reported(connection, run.key, silent):
                telling.queue_contact(connection, run.key, silent, run.token_revoked_at, now)
            # Only once it has settled are its last rows and its cause of death in.
            if judgement.settled and judgement.state in ENDED:
                telling.queue_end(connection, run.key, judgement.state, now)
            runs.set_verdict(connection, run, judgement.state, verdict)
            # A rule that failed and is no longer applied, as after the end, has not recovered.
            failing = set(run.failing_rules) - judgement.sound_rules | judgement.failed_rules
            if failing != set(run.failing_rules):
                runs.set_failing_rules(connection, run.key, failing)
            if judgement.settled_attempts or judgement.settled:
                is_done = judgement.settled and not is_looping
                runs.stop_watching(connection, run, judgement.settled_attempts, is_done)

        return self._writer.submit(write)

    def _note_unjudged(self, run: Run | Watched) -> None:
        self._log_failure(f"judging {run.id}", run)

        def write(connection: sa.Connection) -> None:
            if current := runs.run_by_key(connection, run.key):
                runs.set_failing_rules(connection, run.key, {*current.failing_rules, ALL_RULES})

        self._writer.submit(write).result()

    def _log_failure(self, what: str, run: Run | Watched) -> None:
        if what not in self._logged_failures:
            self._logged_failures.add(what)
            log.exception("%s failed, first on the run %s", what, run.id)


def _is_reconnecting(snapshot: Snapshot, since: float) -> bool:
    live = [] if snapshot.superseded else snapshot.ranks
    return any(rank.heard_at < since and not rank.has_ended for rank in live)


def _most_urgent_question(changes: list[Change]) -> Question | None:
    asking = [change for change in changes if change.question is not None]
    asking.sort(key=lambda change: change.finding.severity == "info")
    return asking[0].question if asking else None


def _unless_alarming(change: Change) -> Change:
    """An all-clear stays: it goes only to those who heard the alarm."""
    return replace(change, alert=None) if change.alert == "opened" else change


def _open_after(before: list[Finding], changes: list[Change]) -> list[Finding]:
    latest = {finding.id: finding for finding in (*before, *(c.finding for c in changes))}
    return [finding for finding in latest.values() if finding.state == "open"]
