"""From the first alert to the end of the job, as Slack, the pages and `status` tell it."""

import contextlib
import re
import signal
import sqlite3
import subprocess

import psutil
import pytest
from playwright.sync_api import expect

from stallwatch._core.wording import duration
from stallwatch_server.store.records import alerts
from support.agents import run_detail
from support.basics import BIN, clean_environment, wait_for
from support.fleets import PlayedRun
from support.storage import Store

# No torch, so that each attempt starts at once.
JOB = """
    import os, signal, sys, time, stallwatch
    fate, steps = os.environ["FATE"], int(os.environ.get("STEPS", 20))
    if fate == "typo":
        sys.exit("no such option: --lr")
    if fate == "hang, and leave cleanly":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for _ in range(steps):
        time.sleep(0.05)
        stallwatch.step()
        if os.path.exists("enough"):
            break
    if fate == "crash":
        raise ValueError("bad batch")
    if fate.startswith("hang"):
        time.sleep(3600)
"""
QUICK = ["--stall-after", "0.5"]


@pytest.fixture
def team(new_server, slack):
    return new_server(STALLWATCH_SLACK_WEBHOOK=slack.url, STALLWATCH_NO_CONTACT_AFTER=3)


@pytest.fixture
def attempt(team, new_job):
    def start(fate, steps=20):
        job = new_job(team).write(JOB)
        job.name = "story"
        return job.start(flags=QUICK, FATE=fate, STEPS=steps, STALLWATCH_RUN_ID="story")

    return start


def headlines(slack, count):
    wait_for(lambda: len(slack.messages) >= count, explain=lambda: slack.messages)
    return [message["text"].splitlines()[0] for message in slack.messages]


def status(server):
    command = [BIN / "stallwatch", "status", "--server", server.url]
    return subprocess.check_output(command, env=clean_environment(server.home), text=True)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_each_attempt_has_its_own_verdict_and_each_incident_a_true_end(team, attempt, slack, page):
    attempt("crash", 10).wait(1)
    headlines(slack, 1)
    hung = attempt("hang, and leave cleanly", 20)
    headlines(slack, 3)
    hung.process.terminate()
    headlines(slack, 4)
    attempt("finish", 30).wait().until_state("finished")
    wait_for(lambda: {finding["state"] for finding in team.alarms("story")} == {"resolved"})
    crashed, again, stuck, closing = headlines(slack, 4)
    assert "bad batch" in crashed
    assert "Training again after" in again
    assert stuck.startswith(":rotating_light:")
    [hang] = [finding for finding in team.alarms("story") if finding["kind"] == "hang"]
    lasted = duration(hang["closed_at"] - hang["began_at"])
    assert f"The job was stopped by SIGTERM after {lasted} of this: {hang['title']}" in closing
    assert ":white_check_mark:" not in closing

    page.goto(f"{team.url}/runs/story")
    for label, state, steps, verdict in [
        ("Attempt 0", "Failed", 10, "bad batch"),
        ("Attempt 1", "Stopped", 20, f"stopped by SIGTERM after {lasted} of this"),
        ("Attempt 2 (latest)", "Finished", 30, "30 steps in"),
    ]:
        page.get_by_label("Attempt", exact=True).select_option(label=label)
        expect(page.locator("#verdict")).to_contain_text(verdict)
        expect(page.locator(".title .badge")).to_have_text(state)
        expect(page.locator(".page-head")).to_contain_text(f"{steps} steps · ran for")
        expect(page.locator("#whole-run")).to_contain_text("All 3 attempts made 60 steps")
    spans = [run_detail(team, f"story?attempt={number}")["attempt"] for number in range(3)]
    assert all(a["heard_at"] < b["started_at"] for a, b in zip(spans, spans[1:], strict=False))
    assert len(slack.messages) == 4


@pytest.mark.parametrize(
    ("victims", "closing"),
    [("the rank", "The job was killed by SIGKILL after"), ("all", "The job fell silent after")],
)
def test_a_hung_job_that_is_killed_outright_gets_its_closing(attempt, slack, victims, closing):
    job = attempt("hang")
    headlines(slack, 1)
    if victims == "all":
        send(everything := job.processes(), signal.SIGSTOP)  # so that none outlives another
        send(everything, signal.SIGKILL)
    else:
        send(psutil.Process(job.process.pid).children(), signal.SIGKILL)
    job.until(lambda: any(closing in message["text"] for message in slack.messages))
    attempt("finish").wait().until_state("finished")
    job.until(lambda: {f["state"] for f in job.server.alarms("story")} == {"resolved"})
    assert not [message for message in slack.messages if "Resolved" in message["text"]]


def test_a_restart_that_fails_before_any_rank_is_not_hidden_by_the_last_attempt(attempt, slack):
    job = attempt("finish").wait()
    job.until_state("finished")
    job.until(lambda: not job.processes())
    attempt("typo").wait(1).until_state("failed")
    crash = job.until_alarm()
    assert "no such option" in crash["evidence"]["last_output"]
    assert run_detail(job.server, "story")["verdict"]["finding_id"] == crash["id"]
    headlines(slack, 1)
    attempt("finish").wait().until_state("finished")
    assert "Started again after" in headlines(slack, 2)[1]
    assert run_detail(job.server, "story")["verdict"]["title"] == "Finished"


class Throttled(PlayedRun):
    def _gpu_row(self, rank, noise):
        return {**super()._gpu_row(rank, noise), "throttle_reasons": 0x40 if rank == 2 else 0}


def test_a_throttled_gpu_that_is_later_seen_to_straggle_is_one_alert(team, slack, cleanup, page):
    run = cleanup(Throttled(team, "hot", 4))
    assert "GPU 2" in headlines(slack, 1)[0]
    [throttled] = team.alarms("hot")
    page.goto(f"{team.url}/gpus")
    expect(page.locator(".history summary")).to_contain_text(f"Now: {throttled['title']}")
    run.slow = 2
    wait_for(lambda: [finding["kind"] for finding in team.alarms("hot")] == ["straggler"])
    [straggler] = team.alarms("hot")
    assert (straggler["id"], straggler["cause"]) == (throttled["id"], "throttled")
    run.end(exit_code=0)
    assert "The job finished after" in headlines(slack, 2)[1]


def test_unmuting_sends_the_hang_that_is_open(team, attempt, slack, page, cleanup):
    job = attempt("hang", 10**6)
    page.goto(f"{team.url}/runs/story")
    page.get_by_role("button", name="Mute run").click()
    job.until(lambda: team.run("story")["muted"])
    (job.folder / "enough").touch()
    hang = job.until_alarm()
    store = cleanup(Store(f"sqlite:///{team.home}/stallwatch.db"))
    job.until(lambda: store.read(alerts.count_by_state, None) == {"muted": 1})
    assert not slack.messages
    page.get_by_role("button", name="Unmute run").click()
    job.until(lambda: any(hang["id"] in message["text"] for message in slack.messages))


def test_a_straggler_that_lasts_to_the_end_is_still_told_afterwards(team, slack, cleanup, page):
    run = cleanup(PlayedRun(team, "slow", 4, slow=2))
    headlines(slack, 1)
    run.end(exit_code=0)
    closing = re.search("The job finished after .* of this", headlines(slack, 2)[1])[0]
    [straggler] = team.alarms("slow")
    cost = f"{straggler['evidence']['cost_share']:.0%} of step time"
    page.goto(team.url)
    for words in ("Finished", straggler["title"], closing, cost):
        expect(page.locator("tbody tr")).to_contain_text(words)
        assert words.lower() in status(team).lower()
    page.goto(run.url)
    expect(page.locator("#verdict.warning h2")).to_have_text(straggler["title"])
    expect(page.locator("#verdict")).to_contain_text(closing)
    expect(page.locator("main")).not_to_contain_text("Resolved")


def test_a_suspended_job_is_paused_and_has_no_rate(team, attempt, slack, page):
    job = attempt("finish", 10**6)
    page.goto(team.url)
    row, rate = page.locator("tbody tr"), page.locator("tbody td").nth(7)
    command = psutil.Process(job.process.pid)

    def as_by_ctrl_z():
        send([command, *command.children(recursive=True)], signal.SIGSTOP)

    def testified_at_s():
        """The page shows a testimony only until the rank's next status, which may come at once."""
        with contextlib.closing(sqlite3.connect(team.home / "stallwatch.db")) as database:
            return database.execute("SELECT at_s FROM reports WHERE kind = 'testimony'").fetchall()

    def as_by_slurm():
        before = testified_at_s()
        send(job.processes(), signal.SIGTSTP)
        job.until(lambda: testified_at_s() != before)
        send(job.processes(), signal.SIGSTOP)

    for suspend in (as_by_ctrl_z, as_by_slurm):
        expect(rate).to_have_text(re.compile(r"\d"))
        suspend()
        expect(row.locator(".badge")).to_have_text("Paused")
        expect(rate).not_to_have_text(re.compile(r"\d"))
        assert status(team).startswith("PAUSED")
        assert "steps/s" not in status(team)
        assert run_detail(team, "story")["verdict"]["title"] == "Paused: the job is suspended"
        send(job.processes(), signal.SIGCONT)
    expect(row.locator(".badge")).to_have_text("Running")
    assert not slack.messages
