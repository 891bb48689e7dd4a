"""A server with too much to do judges hangs first, invents nothing, and says that it is behind."""

import contextlib
import json
import sqlite3
import subprocess
import threading
import types

import pytest

from stallwatch._core import wire
from stallwatch_server import clock
from stallwatch_server.diagnosis import rounds
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.lag import Lag
from stallwatch_server.lag_watch import LagWatch
from stallwatch_server.snapshot import Process
from stallwatch_server.store import folding
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import alerts, findings
from stallwatch_server.store.series import rollups
from stallwatch_server.store.writer import FEWEST_ROUTINE_JOBS, Writer
from support.agents import step_table
from support.basics import BIN, clean_environment, wait_for
from support.fleets import PlayedRun
from support.slack import Receiver
from support.storage import Store

HEALTHY = wire.Status(9, "forward", 50, slowest_s={"forward": 0.1})
STUCK = wire.Status(9, "forward", 50, 14, 14, 14, slowest_s={"forward": 0.1})
STACKS = wire.Stall(9, 50, [wire.Thread("MainThread", [wire.Frame("a.py", 1, "f")], "training")])


@pytest.fixture
def store(tmp_path, cleanup):
    return cleanup(Store(f"sqlite:///{tmp_path}/test.db"))


def test_the_page_the_probe_status_and_one_alert_say_that_it_is_behind(new_server, cleanup, page):
    from playwright.sync_api import expect

    hook = cleanup(Receiver())
    server = new_server(
        STALLWATCH_WEBHOOK=hook.url,
        STALLWATCH_WEBHOOK_SECRET="s",
        STALLWATCH_BEHIND_AFTER="3",
        STALLWATCH_NO_CONTACT_AFTER="4",
    )
    healthy, hung = (cleanup(PlayedRun(server, name, 2, 20)) for name in ("healthy", "hung"))
    page.goto(healthy.url)

    def status(*flags):
        command = [BIN / "stallwatch", "status", "--server", server.url, *flags]
        return subprocess.check_output(command, env=clean_environment(server.home), text=True)

    def told():
        return [(m["event"], "server" in m or m["run"]["name"]) for m in hook.messages]

    with contextlib.closing(sqlite3.connect(next(server.home.glob("*.db")), timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")  # as a slow disk would, it holds up every write
        hung.stuck = 1
        wait_for(lambda: server.get("/healthz")["status"] == "behind")
        assert server.get("/healthz")["lag_s"] >= 3
    assert status().startswith("The server is behind")
    expect(page.locator("#behind")).to_contain_text("The server is behind")
    expect(page.locator("#toast")).to_have_text("The server has caught up")
    expect(page.locator("#behind")).to_be_empty()
    wait_for(lambda: len(told()) >= 3)
    assert sorted(told(), key=str) == [("behind", True), ("caught_up", True), ("opened", "hung")]
    assert server.get("/healthz")["status"] == "ok"
    assert "behind" not in json.loads(status("--json"))
    assert server.run("healthy")["state"] == "running"


def test_of_200_runs_a_hang_is_judged_first_and_every_other_in_its_turn(store, monkeypatch):
    now = clock.now()
    monkeypatch.setattr("stallwatch_server.store.writer.COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(rounds, "SLICE_S", 0)  # there is time for one run of each sort
    for number in range(200):
        process = store.join(f"run-{number}", at=now)
        if 100 <= number < 110:
            store.send(process, at=now, ending=wire.Ending(exit_code=0))
    store.send(process, at=clock.now(), status=STUCK, stall=STACKS)
    judge, order = Judge(store.database, store.writer, Thresholds(), 0), []
    judge_one = judge.judge
    judge.judge = lambda run, *times: order.append(run.id) or judge_one(run, *times)
    judging = rounds.Rounds(judge, lag := Lag(store.writer), Thresholds())
    judging.judge_due()
    assert order == ["run-199", "run-0"]
    assert store.run("run-199").state == "hung"
    assert lag.seconds(clock.now() + 3600) >= 3000
    for _ in range(5):
        judging.judge_due()
    assert [name for name in order if len(name) == 5] == [f"run-{n}" for n in range(6)]


class Crowd:
    """Rounds over runs that take a set time to judge, on a clock of their own."""

    def __init__(self, store, monkeypatch, size, cost_s=0.04):
        self.store, self.now, self.order, self.cpu_s = store, 1000.0, [], 0.0
        monkeypatch.setattr("stallwatch_server.store.writer.COMMIT_INTERVAL_S", 0)
        monkeypatch.setattr(clock, "now", lambda: self.now)
        monkeypatch.setattr(rounds, "time", types.SimpleNamespace(thread_time=lambda: self.cpu_s))
        self.keys = [store.join(f"run-{number}", at=self.now) for number in range(size)]
        judge = Judge(store.database, store.writer, Thresholds(), 0)
        judge_one = judge.judge

        def noted(run, *rest):
            self.order.append(run.id)
            self.cpu_s += cost_s
            return judge_one(run, *rest)

        judge.judge = noted
        self.rounds = rounds.Rounds(judge, Lag(store.writer), Thresholds())

    def judged_after(self, seconds, silent=()):
        self.now, self.order = self.now + seconds, []
        for key in set(self.keys) - set(silent):
            self.store.send(key, at=self.now, status=HEALTHY)
        self.rounds.judge_due()
        return self.order


NAN = wire.Status(9, non_finite={"loss": wire.NonFinite(8, 9, in_a_row=2)})


@pytest.mark.parametrize(
    "news",
    [
        {"ending": wire.Ending(exit_code=1)},
        {"stall": STACKS},
        {"status": STUCK},
        {"status": NAN},
        {"gpus": [wire.Gpu("a", 0, xids=[79])]},
        None,
    ],
)
def test_healthy_runs_wait_their_turn_and_one_with_news_or_silence_does_not(
    store, monkeypatch, news
):
    crowd = Crowd(store, monkeypatch, 100)
    assert len(crowd.judged_after(0)) == len(crowd.judged_after(3)) == 100
    assert crowd.judged_after(3) == []
    if news is not None:
        store.send(crowd.keys[7], at=crowd.now, **news)
    assert crowd.judged_after(11, silent=[] if news else crowd.keys[7:8]) == ["run-7"]
    assert len(crowd.judged_after(30)) == 100


def test_a_very_large_run_is_judged_when_its_stacks_are_in_and_when_a_rank_is_stuck(
    store, monkeypatch
):
    crowd = Crowd(store, monkeypatch, 1, cost_s=2)
    [key], standing = crowd.keys, wire.Status(9, "wait", 50, 3, 3, 3)
    for _ in range(8):
        assert crowd.judged_after(30)

    def is_judged_after(seconds, **reports):
        crowd.now += seconds
        store.send(key, at=crowd.now, **{"status": standing, **reports})
        return bool(crowd.judged_after(0, silent=[key]))

    assert [is_judged_after(2, stall=STACKS), is_judged_after(2)] == [False, True]
    assert [is_judged_after(2), is_judged_after(1, status=STUCK)] == [False, True]
    assert store.run("run-0").state == "hung"
    assert [is_judged_after(4, status=STUCK) for _ in range(3)] == [False, False, True]


def test_a_rank_that_reports_less_often_is_not_taken_for_silent():
    for interval_s, is_fresh in ((1, False), (4, True)):
        rank = Process(status=wire.Status(interval_s=interval_s), received_at={"status": 100})
        assert (rank.is_fresh("status", 107), rank.is_fresh("status", 109)) == (is_fresh, False)


def test_other_writes_overtake_the_routine_ones(tmp_path, cleanup):
    database = cleanup(Database(f"sqlite:///{tmp_path}/test.db"))
    writer, order, began, go_on = (
        cleanup(Writer(database)),
        [],
        threading.Event(),
        threading.Event(),
    )
    writer.submit(lambda _: began.set() or go_on.wait())
    began.wait()
    count = 3 * FEWEST_ROUTINE_JOBS
    routine = [writer.submit(lambda _, n=n: order.append(n), routine=True) for n in range(count)]
    writer.submit(lambda _: order.append("verdict"))
    writer.hurry(routine[-1:])
    assert writer.waited_s > 0
    go_on.set()
    routine[-2].result()
    assert order == ["verdict", count - 1, *range(count - 1)]


@pytest.mark.parametrize(("unheard_s", "state"), [(0, "no_contact"), (70, "running")])
def test_the_servers_own_lateness_is_not_a_jobs_silence(store, unheard_s, state):
    store.send(store.join(at=100), at=100, status=HEALTHY)
    judge = Judge(store.database, store.writer, Thresholds(), 0)
    judge.await_stored([judge.judge(store.run(), 170, unheard_s)])
    assert store.run().state == state
    assert bool(store.read(alerts.count_by_state, None)) == (state == "no_contact")


def test_a_rank_whose_word_is_still_queued_is_not_blamed(store):
    waits = wire.Status(9, "wait", 50, 90, 90, 90, slowest_s={"wait": 0.1}, group_timeout_s=60)
    first, second = (store.join(rank=rank, world_size=2, at=100) for rank in range(2))
    store.send(second, at=100, status=HEALTHY)
    store.send(first, at=190, status=waits)
    judge = Judge(store.database, store.writer, Thresholds(), 0)

    def hangs(unheard_s):
        judge.await_stored([judge.judge(store.run(), 190, unheard_s)])
        return [f for f in store.read(findings.findings_of, store.run().key) if f.kind == "hang"]

    assert not hangs(90)
    assert hangs(0)


def test_a_silence_that_has_counted_is_never_excused_afterwards():
    lag, heard_until = Lag(writer := types.SimpleNamespace()), []
    for now, writer.waited_s in enumerate([0.2, 0.2, 30, 31, 0.2, *[0.2] * 6], 100):
        heard_until.append(now - lag.unheard_s(now))
    assert heard_until == [100, *[101] * 8, 109, 110]


@pytest.mark.parametrize(
    ("lags_s", "told"),
    [
        ([0, 3600, 3601, *[0] * 40], 0),  # it was suspended
        ([12] * 5 + [0] * 20, 1),
        (([12] * 5 + [0] * 20) * 3 + [0] * 20, 2),
        (([12] * 5 + [0] * 40) * 2, 4),
    ],
)
def test_each_episode_is_told_once(store, lags_s, told):
    lag, start = Lag(store.writer), clock.now()
    watch = LagWatch(lag, store.writer, "here", 10)
    for second, lag_s in enumerate(lags_s):
        lag.judged_until = start + second - lag_s
        watch.check(start + second)
    store.writer.submit(lambda _: None).result()
    assert [alert.event for alert in store.read(alerts.load, 9)] == (["behind", "caught_up"] * 2)[
        :told
    ]


def test_folding_in_slices_counts_each_chunk_once(store, monkeypatch):
    monkeypatch.setattr(folding, "SLICE_S", 0)
    monkeypatch.setattr(folding, "REST_S", 0)
    processes = [store.join(f"run-{number}") for number in range(3)]
    for process in processes * 2:
        store.send(process, step_table(0, [1, 2]))
    folder = folding.Folder(store.database, store.writer)
    assert folder.fold_slice()
    assert len(store.read(rollups.queued_chunks, 99)) == 4
    store.write(rollups.fold)  # as a replay or another server would
    folded = store.read(lambda c: c.exec_driver_sql("SELECT * FROM rollups").all())
    while folder.fold_slice():
        pass
    assert store.read(lambda c: c.exec_driver_sql("SELECT * FROM rollups").all()) == folded
