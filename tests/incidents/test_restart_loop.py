"""The same failure in attempt after attempt."""

import itertools

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from stallwatch._core.findings import Finding, Location, Suspect
from stallwatch._monitor.verdicts import HANG_EXIT_CODE
from stallwatch_server.diagnosis.lifecycle import restart_loop
from stallwatch_server.diagnosis.lifecycle.restart_loop import FailedAttempt
from support.agents import agent, hello, run_detail, step_table
from support.basics import wait_for
from support.slack import Receiver

DAY_S = 86_400


def failures(apart_s, steps, resumed, hosts="aaa"):
    line = Location("/srv/train.py", 7, "main")
    times = itertools.count(0, apart_s)
    return [
        FailedAttempt(
            Finding(
                kind="crash", cause="exception", severity="critical", title="Boom", advice="",
                suspects=[Suspect(1, host=host)], location=line, opened_at=at,
            ),
            count,
            start,
        )
        for at, count, start, host in zip(times, steps, resumed, hosts, strict=False)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("failed", "said"),
    [
        (failures(60, [0, 0, 0], [None] * 3), "fails before its first step"),
        (failures(60, [950, 50, 50], [None, 900, 900]), "does not advance: it resumed from step"),
        (failures(DAY_S, [950, 50, 50], [None, 900, 900]), "does not advance"),
        (failures(60, [120] * 3, [None, 100, 200]), "advances between failures"),
        (failures(DAY_S, [12] * 3, [None] * 3), "no sign of advancing"),
        (failures(60, [12] * 3, [None] * 3), "fails at train.py:7, on a."),
        (failures(60, [12] * 3, [None] * 3, "aba"), "not always on the same host"),
        (failures(DAY_S, [9000] * 3, [None, 8000, 16_000]), None),
        (failures(DAY_S, [9000, 7000, 8000], [None] * 3), None),
        (failures(60, [12] * 2, [None] * 2), None),
    ],
)
def test_what_is_a_loop(failed, said):
    assert restart_loop.is_loop(failed) == (said is not None)
    assert said is None or said in restart_loop.describe(failed, 3).advice


def attempt(server, run_id, line=None, steps=5, **ending):
    """Plays one, which fails at ``line``, and waits until it has been judged."""
    if line is not None:
        frames = [wire.Frame("/srv/train.py", line, "main")]
        ending["error"] = wire.Error("ValueError", "bad label", frames)
    known = {finding["id"] for finding in run_detail(server, run_id).get("findings", ())}
    with agent(server, hello(run_id, host="node-7")) as rank:
        rows = step_table(0, range(1, steps + 1))
        rows.at_s = [0.0] * steps
        rank.ask(wire.Batch(0, 1, [rows], status=wire.Status(steps)))
        rank.ask(wire.Batch(0.01, 2, ending=wire.Ending(**ending)))
    if line is not None:
        wait_for(lambda: {f["id"] for f in run_detail(server, run_id)["findings"]} - known)


def test_one_finding_and_one_alert_until_the_job_gets_past_it(new_server, cleanup, page):
    hook = cleanup(Receiver())
    server = new_server(STALLWATCH_WEBHOOK=hook.url, STALLWATCH_WEBHOOK_SECRET="a secret")
    for _ in range(5):
        attempt(server, "looping", line=7)
    [loop] = server.findings("looping")
    assert (loop["kind"], loop["state"], loop["location"]["line"]) == ("restart_loop", "open", 7)
    assert loop["title"].startswith("Restart loop, 5 attempts in a row: ")
    assert [suspect["host"] for suspect in loop["suspects"]] == ["node-7"]
    page.goto(f"{server.url}/runs/looping")
    expect(page.locator("#verdict h2").first).to_contain_text(loop["title"])
    expect(page.locator("#restarts tbody tr")).to_have_count(4)
    expect(page.locator("#findings")).to_have_count(0)

    attempt(server, "looping", steps=50, exit_code=0)
    wait_for(lambda: server.findings("looping")[0]["closed_as"] == "recovered")

    def told(event):
        return [m["finding"]["kind"] for m in hook.messages if m["event"] == event]

    wait_for(lambda: "restart_loop" in told("resolved"))
    assert told("opened") == ["crash", "crash", "restart_loop"]


def test_another_failure_or_a_preemption_is_no_repeat(server):
    for line in (7, 7, None, 7, 8, 8, 8, 9):
        attempt(server, "mixed", line, **({} if line else {"signal": "SIGTERM"}))
    found = [(f["kind"], f["location"]["line"]) for f in reversed(server.findings("mixed"))]
    assert found == [("crash", 7)] * 3 + [("restart_loop", 8), ("crash", 9)]
    assert server.findings("mixed")[1]["closed_as"] == "failed"


def test_a_hang_that_repeats_is_still_ended_each_time(job, server):
    job.write("""
        import threading, stallwatch
        stallwatch.init()
        for _ in range(12):
            stallwatch.step()
        with stallwatch.phase("forward", stall_after=1):
            threading.Event().wait()  # <- here
    """)
    again = 'for _ in 1 2 3 4; do python "$0"; done'
    job.start("sh", "-c", again, flags=["--on-hang=restart"]).wait(HANG_EXIT_CODE)
    [loop] = server.alarms(job.name)
    assert (loop["kind"], loop["evidence"]["attempts"]) == ("restart_loop", 4)
    assert f"Each attempt hangs at train.py:{job.marked_line}" in loop["advice"]
