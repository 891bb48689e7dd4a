"""Closings where an incident meets something else: a wrapper script, a loop, a mute, an upgrade."""

import lzma
import sqlite3

import pytest

from stallwatch._core import wire
from stallwatch._core.findings import Finding
from stallwatch_server.api.ui import run_list
from stallwatch_server.diagnosis.loops import REQUEUE_S
from stallwatch_server.incident import Ended, advance, begin
from stallwatch_server.store.records import alerts, findings, runs, telling
from stallwatch_server.store.records.endings import ending_of
from support.post import Post
from support.recordings import FORMATS, RUN_ID
from support.storage import Store
from support.story import Story


@pytest.fixture
def post(store, cleanup):
    return Post(store, cleanup)


def heard(hook):
    return [(m["event"], (m["finding"] or {}).get("kind")) for m in hook.messages]


def test_a_wrapper_that_exits_with_0_hides_no_hang(post):
    hook, store = post.webhook(), post.store
    launcher = store.join(role="launcher", at=post.now)
    story = Story(post, "run")
    story.play("hang", "kill")
    store.send(launcher, at=post.now, ending=wire.Ending(exit_code=0))
    story.settle()
    assert hook.messages[-1]["title"].startswith("The job was stopped by SIGTERM after")
    assert run_list._row(store.database, "run").verdict.tone == "critical"


def test_a_pause_that_turns_into_a_hang_has_not_resolved(post):
    story = Story(post, "run")
    story.status = wire.Status(1, since_step_s=30, phase_s=30)
    story.settle()
    story.play("hang")
    found = post.store.read(findings.findings_of, post.store.run().key)
    assert [(f.kind, f.closed_as) for f in found] == [("hang", None), ("pause", "explained")]


def looping(post):
    story = Story(post, "run")
    story.play(*["hang", "kill", "restart"] * 2, "hang")
    return story


@pytest.mark.parametrize(
    ("ending", "wait_s", "words"),
    [
        ({"signal": "SIGTERM"}, 0, "The job was stopped"),
        ({"exit_code": 86, "stopped_by": "on-hang"}, REQUEUE_S, "The job failed"),
    ],
)
def test_a_loop_ends_with_its_job_and_hides_no_later_hang(post, ending, wait_s, words):
    hook, story = post.webhook(), looping(post)
    assert heard(hook)[-1] == ("opened", "restart_loop")
    story.kill(**ending)
    story.settle(11)
    assert (heard(hook)[-1][0] == "opened") == bool(wait_s)
    story.settle(wait_s)
    assert heard(hook)[-1] == ("ended", "restart_loop")
    assert hook.messages[-1]["title"].startswith(words)
    assert not post.store.read(runs.watched_runs)
    hook.messages.clear()
    story.play("restart", "hang", "step")
    story.settle()
    assert heard(hook) == [("opened", "hang"), ("resolved", "hang")]
    assert not post.store.read(ending_of, post.store.run(), post.now).findings


def test_a_third_hang_that_clears_is_no_loop(post):
    hook, story = post.webhook(), looping(post)
    story.play("step", "step", "hang")
    assert heard(hook)[-2:] == [("resolved", "restart_loop"), ("opened", "hang")]


def test_a_closing_does_not_overtake_an_opening_that_waits_for_its_line(post):
    hook, store = post.webhook(), post.store
    store.join()
    seen = Finding(kind="straggler", cause="host", severity="warning", title="t", advice="")
    finding, run_key = begin(seen, post.now).finding, store.run().key
    key = store.write(findings.save, run_key, None, finding)
    store.write(telling.queue, run_key, key, "opened", post.now, True)
    closing = advance(finding, Ended("finished", post.now), post.now)
    store.write(telling.record, run_key, None, closing, post.now)
    post.wait(0, 0, telling.HOLD_S)
    assert [event for event, _ in heard(hook)] == ["opened", "ended"]


def test_unmuting_tells_of_contact_as_it_is_now(post):
    hook, story = post.webhook(), Story(post, "run")

    def fall_silent():
        post.now += 100
        story.judge.judge_all(post.now)
        post.wait(0, 0)

    story.settle()
    fall_silent()
    story.play("mute")
    fall_silent()
    story.unmute()
    post.wait(0, 0)
    assert heard(hook) == [("no_contact", None)]
    story.settle()
    assert heard(hook)[1:] == [("back_in_contact", None)]


def test_unmuting_sends_nothing_about_a_run_of_long_ago(post):
    hook, story = post.webhook(), Story(post, "run")
    story.play("mute", "hang")
    post.now += 2 * alerts.GIVE_UP_S
    story.unmute()
    post.wait(0, 0)
    assert not hook.messages


@pytest.mark.parametrize(
    ("kind", "is_marked", "run_state", "closed_as", "leads"),
    [
        ("straggler", True, "finished", "ended", True),
        ("hang", True, "finished", "finished", False),
        ("pause", True, "finished", None, False),
        ("hang", False, "finished", None, False),
        ("hang", False, "stopped", "ended", True),
    ],
)
def test_what_an_earlier_release_resolved(
    tmp_path, cleanup, kind, is_marked, run_state, closed_as, leads
):
    path = tmp_path / "old.db"
    path.write_bytes(lzma.decompress((FORMATS / "3/database.xz").read_bytes()))
    evidence = '{"ended_with_attempt":true}' if is_marked else "{}"
    old = sqlite3.connect(path)
    with old:
        old.execute("UPDATE runs SET state = ?", [run_state])
        old.execute(
            "UPDATE findings SET kind = ?, evidence = ?, state = 'resolved', "
            "resolved_at = (SELECT max(heard_at) FROM processes) WHERE kind = 'crash'",
            [kind, evidence],
        )
    old.close()
    store = cleanup(Store(f"sqlite:///{path}"))
    [finding] = store.read(findings.findings_of, store.run(RUN_ID).key)
    assert finding.closed_as == closed_as
    assert (run_list._row(store.database, RUN_ID).verdict.finding_id == finding.id) == leads
