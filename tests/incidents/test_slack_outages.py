"""Slack is down, refuses, is slow, or keeps threads."""

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from support.agents import agent, hello
from support.basics import free_port, wait_for
from support.fleets import PlayedRun
from support.slack import SlackApi, SlackReceiver
from support.teams import TeamServer, bearer, visit

pytestmark = pytest.mark.slow


def hung(server, cleanup, name, **identity):
    run = cleanup(PlayedRun(server, name, 2, 20, host=name, **identity))
    run.stuck = 1
    return run


def undelivered(server):
    return server.get("/api/ui/alerts/failed")["alerts"]


def test_the_pages_say_that_slack_is_down_or_refuses(tmp_path, cleanup, browser):
    port = free_port()
    hook = f"http://127.0.0.1:{port}/services/secret"
    server = cleanup(TeamServer(tmp_path / "server", STALLWATCH_SLACK_WEBHOOK=hook))
    owner, other = server.token("viewer", "ana", "lm"), server.token("viewer", "bo", "lm")
    with visit(browser, server.url, server.admin) as tab:
        notice = tab.locator("#failed-alerts")
        ours = hung(server, cleanup, "<i>ours", owner="ana", project="lm")
        hung(server, cleanup, "theirs", project="secret")
        expect(notice).to_contain_text("2 alerts could not be delivered")
        row = notice.get_by_role("listitem").filter(has_text="<i>ours: Rank 1")
        expect(row).to_contain_text(
            "To slack: no answer (connection refused). The server keeps trying."
        )

        keys = {"keys": [alert["key"] for alert in undelivered(server)]}
        outsider = server.token("admin", "cy", "speech")
        for action in ("retry", "dismiss"):
            path = f"/api/ui/alerts/{action}"
            assert server.http.post(path, json=keys, headers=bearer(other)).status_code == 403
            assert server.http.post(path, json=keys, headers=bearer(outsider)).json()["keys"] == []
        notice.get_by_role("listitem").filter(has_text="theirs").get_by_text("Dismiss").click()
        expect(notice).to_contain_text("1 alert could not be delivered")

        slack = cleanup(SlackReceiver(port=port))
        slack.failures += [(410, "channel_is_archived", {})] * 100
        row.get_by_role("button", name="Retry").click()
        expect(row).to_contain_text("HTTP 410 channel_is_archived")

    with visit(browser, ours.url, other) as tab:
        expect(tab.locator("#failed-alerts")).to_contain_text("channel_is_archived")
        expect(tab.locator("#failed-alerts button")).to_have_count(0)
    with visit(browser, ours.url, owner) as tab:
        slack.failures.clear()
        tab.get_by_role("button", name="Retry").click()
        expect(tab.locator("#failed-alerts")).to_be_empty()
    [message] = wait_for(lambda: slack.messages)
    assert "ours" in message["text"]


def test_slack_answers_after_eight_seconds(new_server, slack, cleanup):
    slack.delay_s = 8.5
    server = new_server(STALLWATCH_SLACK_WEBHOOK=slack.url)
    hung(server, cleanup, "slow")
    wait_for(lambda: 'stallwatch_alerts{state="sent"} 1' in server.http.get("/metrics").text)
    assert (slack.tries, undelivered(server)) == (1, [])


def test_an_incident_is_one_thread_through_a_refusal_and_restarts(tmp_path, cleanup):
    api = cleanup(SlackApi())
    api.is_member = False
    server = cleanup(TeamServer(tmp_path, **api.variables, STALLWATCH_NO_CONTACT_AFTER=600))

    def restart():
        server.process.terminate()
        server.process.wait()
        server.start()

    greeting, stuck = hello("resnet", owner="ana"), wire.Status(quiet_s=100, since_step_s=100)
    with agent(server, greeting) as rank:
        rank.ask(wire.Batch(100, 1, status=stuck))
        [failure] = wait_for(lambda: undelivered(server))
    assert failure["error"] == "not_in_channel (invite the app to the channel)"
    api.is_member = True
    restart()
    wait_for(lambda: api.threads and not undelivered(server))
    restart()
    path = f"/api/ui/findings/{failure['finding_id']}/acknowledge"
    server.http.post(path, json={"on": True}, headers=bearer(server.token("viewer", "ana")))
    wait_for(lambda: "*Status:* Open; acknowledged by ana" in api.threads[0][0])

    with agent(server, greeting) as rank:
        rank.ask(wire.Batch(101, 2, ending=wire.Ending(exit_code=1)))
    wait_for(lambda: len(api.threads[0]) == 2 and "*Status:* Open" not in api.threads[0][0])
    first, reply = api.threads[0]
    closing = first.splitlines()[1].removeprefix("*Status:* ").partition(";")[0]
    assert closing.startswith("The job failed after ")
    assert closing in reply
    assert sum(failure["finding_id"] in thread[0] for thread in api.threads) == 1
    kept = b"".join(file.read_bytes() for file in server.home.iterdir() if file.is_file())
    assert api.TOKEN.encode() not in kept
