"""Which run is judged when. One that may be hanging goes first, however many others wait."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass

from stallwatch_server import clock
from stallwatch_server.diagnosis.judge import Judge, Judged
from stallwatch_server.lag import Lag
from stallwatch_server.store.database import Database
from stallwatch_server.store.records.runs import Run
from stallwatch_server.store.records.snapshots import latest_alarms

INTERVAL_S = 0.5
SLICE_S = 0.4  # of each round for the urgent runs, and as much for the others
# Costly runs are judged less often, so that one, and all together, take these shares of a core.
ONE_RUN_SHARE, ALL_RUNS_SHARE = 0.05, 0.25
LONGEST_REST_S = 1.5


@dataclass
class _Turn:
    due_at: float
    alarm_at: float | None = None  # of the latest alarm that has been judged
    is_stalled: bool = False


class Rounds:
    def __init__(self, database: Database, judge: Judge, lag: Lag) -> None:
        self._database, self._judge, self._lag = database, judge, lag
        self._turns: dict[int, _Turn] = {}  # by run

    def judge_due(self) -> None:
        now, own = clock.now(), self._judge.own_runs()
        self._turns = turns = {run.key: self._turns.get(run.key) or _Turn(now) for run in own}
        with self._database.read() as connection:
            alarms = latest_alarms(connection)
        stalled: list[Run] = []
        ending: list[Run] = []
        routine: list[Run] = []
        for run in sorted(own, key=lambda run: turns[run.key].due_at):
            turn, alarm = turns[run.key], alarms.get(run.key)
            is_news = alarm is not None and alarm.received_at != turn.alarm_at
            if turn.due_at > now:
                break
            if turn.is_stalled or (alarm and is_news and not alarm.is_an_end):
                stalled.append(run)
            else:
                (ending if is_news else routine).append(run)
        for queue in (stalled + ending, routine):
            judged = self._judge_slice(queue)
            self._judge.await_stored(judged)
            for one in judged:
                alarm = alarms.get(one.run.key)
                turns[one.run.key].alarm_at = alarm.received_at if alarm else None
        self._lag.judged_until = min((turn.due_at for turn in turns.values()), default=None)

    def _judge_slice(self, queue: Iterable[Run]) -> list[Judged]:
        share = min(ONE_RUN_SHARE, ALL_RUNS_SHARE / max(len(self._turns), 1))
        judged, deadline = [], clock.now() + SLICE_S
        for run in queue:
            now, began_s = clock.now(), time.thread_time()
            judged.append(one := self._judge.judge(run, now, self._lag.unheard_s(now)))
            turn = self._turns[run.key]
            turn.is_stalled = one.is_stalled
            rest_s = (time.thread_time() - began_s) / (ONE_RUN_SHARE if one.is_stalled else share)
            turn.due_at = now + min(rest_s, LONGEST_REST_S)
            if clock.now() > deadline:
                break
        return judged
