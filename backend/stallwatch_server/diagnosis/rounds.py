"""Which run is judged when. One in trouble goes first, however many others wait."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from statistics import median

from stallwatch_server import clock
from stallwatch_server.diagnosis.judge import SETTLE_S, Judge
from stallwatch_server.diagnosis.run_state import silence_limit_s
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.lag import USUAL_WAIT_S, Lag
from stallwatch_server.store.records.runs import Watched

INTERVAL_S = 0.5
SLICE_S, ROUTINE_PART = 0.4, 0.25  # of each round for the runs in trouble, and for the others
# Healthy runs are judged less often where that is costly, so that one, and all together, take
# these shares of a core.
ONE_RUN_SHARE, ALL_RUNS_SHARE = 0.04, 0.1
LONGEST_REST_S = 15.0  # of one such run, for its own sake
TROUBLED_REST_S = 1.5
PUT_OFF_S = 6.0  # the longest that a very large run in trouble waits for news
LONGEST_HASTE_S = 60.0  # for which its other rules are then left out
USUAL_COST_S = 0.04
NEWS_S = 15.0  # for how long news keeps a run among those in trouble: a crash waits for more


@dataclass
class _Turn:
    due_at: float  # for all the rules
    cost_s: float = 0.0  # of all the rules
    judged_at: float = -math.inf
    stalled_at: float = 0.0  # the run's, when it was last judged
    news_at: float = 0.0
    is_stalled: bool = False
    put_off_at: float | None = None


def _rest_s(cost_s: float) -> float:
    """What a large run costs beyond the usual counts twice, which halves its share of a core."""
    return min((cost_s + max(cost_s - USUAL_COST_S, 0)) / ONE_RUN_SHARE, LONGEST_REST_S)


def _is_worth_it(run: Watched, turn: _Turn, now: float, is_flooded: bool) -> bool:
    """For a run that takes seconds to judge: the word that decides would wait that long."""
    turn.put_off_at = turn.put_off_at or now
    if (run.news_at != turn.news_at and run.state != "hung") or now - turn.put_off_at > PUT_OFF_S:
        return True
    # Its stacks are best read once, when all are in.
    has_new_stacks = run.stalled_at != turn.stalled_at
    return has_new_stacks and not is_flooded and now - run.stalled_at > USUAL_WAIT_S


class Rounds:
    def __init__(self, judge: Judge, lag: Lag, thresholds: Thresholds) -> None:
        self._judge, self._lag = judge, lag
        self._first_silence_s = min(thresholds.no_contact_after, SETTLE_S)
        self._last_silence_s = silence_limit_s(thresholds) + NEWS_S
        self._turns: dict[int, _Turn] = {}  # by run

    def judge_due(self) -> bool:
        """Says whether to call again at once."""
        now, own = clock.now(), self._judge.own_runs()
        self._turns = turns = {run.key: self._turns.get(run.key) or _Turn(now) for run in own}
        heard_until = now - self._lag.unheard_s(now)
        is_flooded = self._lag.storing_s(now) > USUAL_WAIT_S
        troubled: list[tuple[int, float, Watched]] = []
        routine: list[Watched] = []
        for run in own:
            turn = turns[run.key]
            urgency = self._urgency(run, turn, heard_until)
            rest_s = min(turn.cost_s / ONE_RUN_SHARE, TROUBLED_REST_S)
            if urgency and turn.cost_s > SLICE_S and not _is_worth_it(run, turn, now, is_flooded):
                continue
            if urgency and turn.judged_at + rest_s <= now:
                troubled.append((-urgency, turn.judged_at, run))
            elif turn.due_at <= now:
                routine.append(run)
        troubled.sort(key=lambda entry: entry[:2])
        routine.sort(key=lambda run: turns[run.key].due_at)
        cycle_s = self._cycle_s()
        self._judge_slice([run for *_, run in troubled], SLICE_S, cycle_s)
        self._judge_slice(routine, SLICE_S * ROUTINE_PART, cycle_s)
        # Runs that come all at once cannot all have their first turn at once.
        first_due_at = min((max(t.due_at, t.judged_at) for t in turns.values()), default=None)
        self._lag.judged_until = first_due_at and first_due_at + cycle_s
        large = [run for run in own if turns[run.key].cost_s > SLICE_S]
        self._lag.hurried_until = max((run.stalled_at + NEWS_S for run in large), default=0.0)
        return any(run in large for *_, run in troubled)  # news may have come meanwhile

    def _urgency(self, run: Watched, turn: _Turn, now: float) -> int:
        """The highest is for a run that may be hanging, and 0 for one that can wait its turn."""
        if turn.is_stalled or run.stalled_at != turn.stalled_at:
            return 3
        if run.news_at and run.news_at > min(now, turn.judged_at) - NEWS_S:
            return 2
        if now - run.heard_at > self._first_silence_s:
            return int(turn.judged_at - run.heard_at < self._last_silence_s)
        return int(run.state != "running")

    def _cycle_s(self) -> float:
        """In which each run can have a turn. One that has had none is taken to cost as most do."""
        costs_s = [turn.cost_s for turn in self._turns.values() if turn.cost_s]
        unknown_s = (len(self._turns) - len(costs_s)) * median(costs_s or [0.0])
        return (sum(costs_s) + unknown_s) / ALL_RUNS_SHARE

    def _judge_slice(self, queue: list[Watched], limit_s: float, cycle_s: float) -> None:
        judged, deadline = [], clock.now() + limit_s
        for run in queue:
            turn, now, began_s = self._turns[run.key], clock.now(), time.thread_time()
            # A large run's other rules would hold up the verdict on its hang.
            is_stalled = turn.is_stalled or run.stalled_at != turn.stalled_at
            is_hasty = turn.due_at > now or (is_stalled and turn.cost_s > SLICE_S)
            is_hasty &= now - turn.due_at < LONGEST_HASTE_S
            judged.append(one := self._judge.judge(run, now, self._lag.unheard_s(now), is_hasty))
            turn.judged_at, turn.is_stalled, turn.put_off_at = now, one.is_stalled, None
            turn.stalled_at, turn.news_at = run.stalled_at, run.news_at
            if not is_hasty:
                # One slow judgement, such as a server's first, does not make a run a costly one.
                turn.cost_s = min(time.thread_time() - began_s, max(2 * turn.cost_s, USUAL_COST_S))
                turn.due_at = now + max(_rest_s(turn.cost_s), cycle_s)
            if clock.now() > deadline:
                break
        self._judge.await_stored(judged)
