"""Servers that die, links that break and disks that fill up."""

import random
import resource
import time

import numpy as np
import pytest

from stallwatch._core import wire
from stallwatch._link import outbox
from stallwatch._link.link import Link
from stallwatch._settings import Settings
from stallwatch_server.store.series.charts import downsample
from support.agents import agent, hello, run_detail, step_table
from support.basics import free_port, wait_for
from support.proxy import PrefixProxy
from support.storage import Store

# The agent's own pace, hurried, so that a hundred outages fit in a test.
HURRIED_JOB = """
import os, time, stallwatch
from stallwatch._link import link, outbox
from stallwatch._monitor import lifecycle, monitor
monitor.TICK_S = link.FIRST_RETRY_S = link.LONGEST_RETRY_S = outbox.LATE_S = 0.02
outbox.KEPT_BYTES = 1000  # so that what is resent comes from the disk
stallwatch.init()
steps = 0
while not os.path.exists("enough"):
    steps += 1
    stallwatch.step()
    time.sleep(0.004)
while len(lifecycle.monitor._link.outbox) > 8:
    time.sleep(0.01)
print(steps)
"""


def test_every_step_is_stored_once_through_100_kills_and_cuts(new_server, new_job, slack, cleanup):
    server = new_server(STALLWATCH_SLACK_WEBHOOK=slack.url)
    proxy, chance = cleanup(PrefixProxy(server)), random.Random(8)
    job = new_job(server).write(HURRIED_JOB).start(monitored=False, STALLWATCH_SERVER=proxy.url)
    job.until(lambda: server.run(job.name))
    for is_a_kill in chance.sample([True] * 10 + [False] * 90, 100):
        job.until(lambda: proxy.is_in_use)
        time.sleep(chance.uniform(0, 0.25))  # the moment: in a hello, a resend or a commit
        if is_a_kill:
            server.kill()
            server.start()
        else:
            proxy.cut()
            job.until(lambda: not proxy.is_in_use)
            proxy.is_cut = False
    (job.folder / "enough").touch()
    run = job.wait().until_state("finished")
    rows = server.steps(job.name)
    assert [row["step"] for row in rows] == list(range(1, int(job.stdout) + 1))
    assert job.stderr.count("cannot report to") == 1
    assert not list(job.folder.rglob("*.spool"))
    assert not [alarm for alarm in server.alarms(job.name) if alarm["kind"] != "slowdown"]
    assert not [message for message in slack.messages if "contact" in message["text"]]

    server.kill()
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))
    store.fold()
    chart = store.read(downsample, store.series(run["id"]), ["step_ms"], 20)
    assert chart.size >= 16  # else it is read from the raw rows
    buckets = chart.columns["step_ms"]
    for at in range(chart.count):
        raw = [row["step_ms"] for row in rows if (row["step"] - chart.start) // chart.size == at]
        stored = [part[at, 0] for part in (buckets.count, buckets.low, buckets.high, buckets.total)]
        np.testing.assert_allclose(stored, [len(raw), min(raw), max(raw), sum(raw)], rtol=1e-4)


@pytest.fixture
def cut_off(new_server, cleanup, monkeypatch, tmp_path, slack):
    """A server behind a proxy that is cut, and a function that links a rank to it."""
    monkeypatch.setenv("STALLWATCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(outbox, "KEPT_BYTES", 1000)
    server = new_server(STALLWATCH_SLACK_WEBHOOK=slack.url)
    proxy = cleanup(PrefixProxy(server))
    proxy.cut()

    def link(age_s, **settings):
        greeting = hello("late")
        greeting.at_s = age_s
        return cleanup(Link(Settings(server=proxy.url, **settings), lambda: greeting, warn=False))

    return server, proxy, link


def test_the_status_overtakes_a_backlog_whose_old_hang_alarms_nobody(cut_off, slack):
    server, proxy, new_link = cut_off
    seconds = 2000
    link = new_link(seconds)
    line = wire.Frame("train.py", 9, "main")
    for second in range(1, seconds - 10):
        status = wire.Status(1, "backward", 5, second, second, second, slowest_s={"backward": 0.1})
        stall = wire.Stall(1, 5, [wire.Thread("MainThread", [line], "training")])
        link.send(wire.Batch(second, tables=[step_table(0, [second])], status=status, stall=stall))
    link.send(wire.Batch(seconds, status=wire.Status(step=seconds, marks=9)))
    proxy.is_cut = False
    wait_for(lambda: server.run("late").get("steps") == seconds)
    assert len(link.outbox) > 0
    wait_for(lambda: not link.outbox)
    assert len(server.steps("late")) == seconds - 11
    assert (server.findings("late"), slack.messages) == ([], [])


def test_past_the_spools_bound_the_oldest_go_and_show_as_a_gap(cut_off, tmp_path, page):
    server, proxy, new_link = cut_off
    link = new_link(400, spool_mib=0.01)
    for second in range(1, 401):
        link.send(wire.Batch(second, tables=[step_table(0, [second])], status=wire.Status(second)))
    wait_for(lambda: link.outbox.has_dropped and link.outbox._spooled_to == 400)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.spool")) <= 0.01 * 2**20
    proxy.is_cut = False
    wait_for(lambda: not link.outbox)
    lost = run_detail(server, "late")["lost_batches"]
    assert 0 < lost < 400
    assert [row["step"] for row in server.steps("late")] == list(range(lost + 1, 401))
    page.goto(f"{server.url}/runs/late")
    page.get_by_text(f"The charts have a gap: {lost} reports").wait_for()


def test_with_no_disk_the_outbox_is_bounded_in_memory(monkeypatch):
    monkeypatch.setenv("STALLWATCH_HOME", "/dev/null/home")
    monkeypatch.setattr(outbox, "MAX_BYTES", 200)
    link = Link(Settings(server=f"http://127.0.0.1:{free_port()}"), lambda: hello("a"), warn=False)
    for second in range(20):
        link.send(wire.Batch(second))
    assert link.outbox.has_dropped
    assert link.outbox._recent_bytes <= 200
    link.close()


def test_a_full_disk_stops_acknowledgements_shows_in_healthz_and_recovers(new_server):
    server, greeting = new_server(), hello("full")
    batch = wire.Batch(1, 1, [step_table(0, [1])])
    unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    with agent(server, greeting) as rank:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        assert rank.ask(batch) == wire.Refusal("the server cannot store data now", retry=True)
    assert server.http.get("/healthz").status_code == 503
    assert server.steps("full") == []
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
    with agent(server, greeting) as rank:
        assert (rank.welcome.acked_seq, rank.ask(batch).seq) == (0, 1)
    assert len(server.steps("full")) == 1
    wait_for(lambda: server.http.get("/healthz").is_success)
    assert server.log.count("the database takes no writes") == 1
