"""Applies every rule to one snapshot, and turns their verdicts into events for its incidents."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.lifecycle.course import Sequel, end_of, is_end_known
from stallwatch_server.diagnosis.lifecycle.inhibition import inhibits, names_the_same
from stallwatch_server.diagnosis.profiles.explanation import explained
from stallwatch_server.diagnosis.profiles.suspicion import Suspicion
from stallwatch_server.diagnosis.rule import Hold, Rule
from stallwatch_server.diagnosis.rules import RULES
from stallwatch_server.diagnosis.run_state import GIVE_UP_S, is_over, silence_limit_s
from stallwatch_server.diagnosis.signals.recent_steps import step_s
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.incident import (
    Change,
    Cleared,
    Ended,
    Event,
    Explained,
    Held,
    Seen,
    advance,
    begin,
    phase_of,
    take_over,
)
from stallwatch_server.snapshot import Snapshot

CLEAR_STEPS = 3  # where steps are long, a rule's time may pass without any news
_STOPPAGES = ("hang", "crash")
_WHILE_TRAINING = {rule.name for rule in RULES if rule.while_training}


def apply_rules(
    snapshot: Snapshot,
    still_open: Sequence[Finding],
    now: float,
    thresholds: Thresholds,
    on_failure: Callable[[str], object],
    on_success: Callable[[str], object] = lambda name: None,
    *,
    sequel: Sequel | None = None,
    silent_s: float = 0.0,
    is_hasty: bool = False,
) -> list[Change]:
    """A rule that raises costs only its own verdict; each callback gets the name of a rule.

    ``silent_s`` is how long the ranks have been silent while the server was listening.
    """
    look = _Look(snapshot, still_open, now, thresholds, sequel or Sequel())

    skips = is_hasty and not look.is_over

    def apply(while_training: bool) -> None:
        for rule in RULES:
            if rule.while_training == while_training and (rule.is_prompt or not skips):
                try:
                    look.apply(rule)
                except Exception:
                    on_failure(rule.name)
                else:
                    on_success(rule.name)

    apply(while_training=False)
    if look.is_over:
        look.end_with_attempt()
    elif silent_s > silence_limit_s(thresholds):
        look.lose(hangs_only=silent_s <= GIVE_UP_S)
    elif any(finding.kind in _STOPPAGES for finding in look.ongoing()):
        look.forget_all_clears()
    elif not snapshot.is_catching_up:
        apply(while_training=True)
    look.hide_symptoms()
    return list(look.changes.values())


class _Look:
    """One judgement of one attempt. An incident comes out of it with at most one change."""

    def __init__(
        self,
        snapshot: Snapshot,
        still_open: Sequence[Finding],
        now: float,
        thresholds: Thresholds,
        sequel: Sequel,
    ) -> None:
        self._snapshot, self._now = snapshot, now
        self._thresholds, self._sequel = thresholds, sequel
        self._before = {finding.id: finding for finding in still_open}
        self.is_over = is_over(snapshot, now, thresholds)
        self.changes: dict[str, Change] = {}

    def apply(self, rule: Rule) -> None:
        if (verdict := rule.judge(self._snapshot, self._now, self._thresholds)) is None:
            return
        unseen = {f.incident: f for f in self._before.values() if f.rule == rule.name}
        for seen in verdict:
            known = unseen.pop(seen.incident, None)
            if not isinstance(seen, Hold):
                if known and known.kind == "hang" and rule.has_recovered(known, self._snapshot):
                    self._advance(known, Cleared())
                    known = None
                self._describe(known, replace(seen, rule=rule.name))
            elif known is not None:
                self._advance(known, Held())
        hang = next((f for f in self.ongoing() if f.kind == "hang"), None) if unseen else None
        for finding in unseen.values():
            is_stuck = finding.kind == "pause" and not rule.has_recovered(finding, self._snapshot)
            if is_stuck and hang is not None:
                self._advance(finding, Explained(hang.title))
            elif event := self._meaning_of_all_clear(rule, finding):
                self._advance(finding, event)

    def end_with_attempt(self) -> None:
        """A crash goes on until the job runs again."""
        cut_off = [finding for finding in self.ongoing() if finding.kind != "crash"]
        if not cut_off or not is_end_known(self._snapshot, self._now):
            return
        end = end_of(self._snapshot, self._sequel)
        for finding in cut_off:
            # What explains a bad end stands, and so does what is still wrong afterwards.
            stands = not (finding.kind == "pause" or finding.rule in _WHILE_TRAINING)
            how = end.how
            if finding.kind == "hang":
                if how == "finished" and not all(rank.has_ended for rank in self._snapshot.ranks):
                    how = "lost"
                stands = how != "finished" and not self._snapshot.superseded
            self._advance(finding, replace(end, how=how, stands=stands))

    def lose(self, hangs_only: bool) -> None:
        """A hung job that falls silent has most likely been killed, witnesses and all."""
        at = max((rank.heard_at for rank in self._snapshot.ranks), default=self._now)
        for finding in self.ongoing():
            if finding.kind == "hang" or not (hangs_only or finding.kind == "crash"):
                stands = finding.kind != "pause" and finding.rule not in _WHILE_TRAINING
                self._advance(finding, Ended("lost", at, stands=stands))

    def forget_all_clears(self) -> None:
        """Time in which a job does not train is no sign that it trains well."""
        for finding in self.ongoing():
            if finding.rule in _WHILE_TRAINING and finding.clear_since is not None:
                self._advance(finding, Held())

    def hide_symptoms(self) -> None:
        standing = self._standing()
        for finding in standing:
            if (cause := next((c for c in standing if inhibits(c, finding)), None)) is None:
                continue
            if finding.id not in self._before:
                self.changes.pop(finding.id, None)
            elif self._before[finding.id].severity == "info":
                self.changes.pop(finding.id, None)
                self._advance(self._before[finding.id], Explained(cause.title))
            elif self._is_new(cause) and names_the_same(cause, finding):
                del self.changes[cause.id]
                self.changes[finding.id] = take_over(self._before[finding.id], cause, self._now)
            # Otherwise both go on: people who were told of a finding are owed its closing.

    def ongoing(self) -> list[Finding]:
        return [finding for finding in self._standing() if phase_of(finding) == "ongoing"]

    def _standing(self) -> list[Finding]:
        latest = self._before | {key: change.finding for key, change in self.changes.items()}
        return [finding for finding in latest.values() if finding.state == "open"]

    def _is_new(self, finding: Finding) -> bool:
        return finding.id in self.changes and finding.id not in self._before

    def _describe(self, known: Finding | None, seen: Finding) -> None:
        now = self._now
        change = advance(known, Seen(seen, not self.is_over), now) if known else begin(seen, now)
        if change is None:
            return
        if (suspicion := Suspicion.of(change.finding)) is not None:
            finding = explained(suspicion, self._snapshot, now)
            change = Change(finding, change.alert, suspicion.question(self._snapshot, now))
        self.changes[change.finding.id] = change

    def _advance(self, finding: Finding, event: Event) -> None:
        if (change := advance(finding, event, self._now)) is None:
            return
        earlier = self.changes.get(finding.id)
        is_first_word = earlier and earlier.alert and self._was_untold(finding)
        # What is found only as its job ends needs one message, not two.
        self.changes[finding.id] = replace(change, alert="opened") if is_first_word else change

    def _was_untold(self, finding: Finding) -> bool:
        return finding.id not in self._before or self._before[finding.id].severity == "info"

    def _meaning_of_all_clear(self, rule: Rule, finding: Finding) -> Event | None:
        """A rule also sees nothing wrong in a job that is dead, which is no recovery."""
        snapshot, sequel = self._snapshot, self._sequel
        if math.isinf(rule.clear_s):
            return None
        if phase_of(finding) == "left behind":
            return Cleared()
        if rule.has_recovered(finding, snapshot):
            return Cleared(0.0 if self.is_over else rule.relapse_s(finding, snapshot))
        if finding.kind == "crash" and snapshot.superseded:
            if sequel.ran_at is not None:
                return Ended("restarted", sequel.ran_at)
            return None if sequel.in_vain_at is None else Ended("retried", sequel.in_vain_at)
        if finding.kind == "crash" and self.is_over:
            return Ended("withdrawn", self._now)
        if snapshot.superseded or (self.is_over and finding.kind in ("hang", "pause")):
            return None
        pace_s = step_s(snapshot) if rule.while_training else 0.0
        return Cleared(max(rule.clear_s, CLEAR_STEPS * pace_s))
