"""What each person on a team server sees, and may do."""

import contextlib
import json
import re
import types

import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from support.basics import wait_for
from support.fleets import PlayedRun
from support.routes import all_routes
from support.slack import SlackReceiver
from support.storage import Store
from support.teams import TeamServer, bearer, visit

pytestmark = pytest.mark.slow

TRIAGE = {"Acknowledge", "Mute finding", "Mute run"}
ADMINS = {"Show stacks now", "Record a trace", "Edit", "Delete"}
ANA = "ana<b>"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A hung run of ana's in the project lm, whose alert Slack refused, and one in another."""
    with contextlib.ExitStack() as stack:

        def keep(thing):
            return stack.enter_context(contextlib.closing(thing))

        slack = keep(SlackReceiver())
        slack.failures += [404] * 1000
        server = keep(
            TeamServer(tmp_path_factory.mktemp("team"), STALLWATCH_SLACK_WEBHOOK=slack.url)
        )
        PlayedRun(server, "over", 1, 20, project="lm", host="idle").end(exit_code=0)
        ours = keep(PlayedRun(server, "ours", 2, 20, owner=ANA, project="lm"))
        theirs = keep(PlayedRun(server, "theirs", 2, 20, owner=ANA, project="secret", host="far"))
        ours.stuck = theirs.stuck = 1
        for run in (ours, theirs):
            run.finding_id = wait_for(lambda run=run: server.alarms(run.name))[0]["id"]
        people = {
            "viewer": server.token("viewer", "bob", "lm"),
            "owner": server.token("viewer", ANA, "lm"),
            "project's admin": server.token("admin", "cy", "lm"),
            "admin": server.admin,
        }
        yield types.SimpleNamespace(server=server, ours=ours, theirs=theirs, people=people)


def labels(tab):
    return {text.strip() for text in tab.locator("button:visible").all_inner_texts()}


def press_everything(tab):
    """Each button once, with those that it brings up. No run is deleted or left muted."""
    pressed = {"Sign out"}
    while True:
        tab.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
        # Backwards, so that Retry comes before Dismiss.
        if not (left := sorted(labels(tab) - pressed, reverse=True)):
            return
        pressed.add(label := left[0])
        # In one step, as an update may take the button away.
        tab.evaluate(
            """(label) => [...document.querySelectorAll("button")]
                .find((one) => one.innerText.trim() === label)?.click()""",
            label,
        )
        if label in TRIAGE:
            tab.get_by_role("button", name=f"Un{label.lower()}").click()
            expect(tab.get_by_role("button", name=label, exact=True)).to_be_visible()
        if (dialog := tab.get_by_role("dialog")).count():
            way_out = "Save" if label == "Edit" else "Cancel"
            dialog.get_by_role("button", name=way_out).click()
            expect(dialog).to_have_count(0)


@pytest.mark.parametrize(
    ("who", "offered"),
    [
        ("viewer", set()),
        ("owner", TRIAGE),
        ("project's admin", TRIAGE | ADMINS),
        ("admin", TRIAGE | ADMINS),
    ],
)
def test_every_button_that_a_person_sees_works(team, browser, who, offered):
    run, writes = team.ours, []
    pages = {
        f"runs/{run.id}": "#verdict",
        f"runs/{run.id}/findings/{run.finding_id}": "#verdict",
        "": "a.run-name",
        "gpus": "text=node-00",
        "hours": "h1",
        f"compare?a={run.id}&b={run.id}": "h1",
        "explain": "h1",
    }
    with visit(browser, run.url, team.people[who]) as tab:
        tab.on("request", lambda request: request.method != "GET" and writes.append(request))
        expect(tab.locator("#verdict")).to_contain_text("stuck")
        assert labels(tab) & (TRIAGE | ADMINS) == offered
        if who in ("viewer", "owner"):  # who then dismisses it
            expect(tab.locator("#failed-alerts")).to_contain_text("could not be delivered")
            assert ("Retry" in labels(tab)) == (who == "owner")
        for path, shown in pages.items():
            tab.goto(f"{team.server.url}/{path}")
            tab.locator(shown).first.wait_for()
            if not path:
                tab.get_by_label("Select ours").check()
                assert ("Delete 1 run" in labels(tab)) == (offered >= ADMINS)
            press_everything(tab)
            while writes:
                reply = writes.pop().response()
                # Played ranks have no profiler.
                assert reply.ok or "too old to record" in reply.text(), (path, reply.url)


def test_only_an_owner_or_an_admin_acknowledges_and_mutes(team):
    run = team.ours
    of_finding = f"findings/{run.finding_id}"

    def status(who, path):
        headers = bearer(team.people[who])
        return team.server.http.post(f"/api/ui/{path}", json={"on": False}, headers=headers)

    for path in (f"runs/{run.id}/mute", f"{of_finding}/mute", f"{of_finding}/acknowledge"):
        assert [status(who, path).status_code for who in team.people] == [403, 200, 200, 200]
    assert status("owner", f"runs/{run.id}/stacks").status_code == 403
    assert status("owner", f"runs/{team.theirs.id}/mute").status_code == 404


def test_an_acknowledgement_says_who_made_it(team, browser):
    server, run, said = team.server, team.ours, f"Acknowledged by {ANA}"
    path = f"/api/ui/findings/{run.finding_id}/acknowledge"
    with visit(browser, run.url, team.people["owner"]) as tab:
        tab.get_by_role("button", name="Acknowledge").click()
        expect(tab.locator("#verdict")).to_contain_text(said)
        tab.get_by_role("button", name="Copy as Markdown").click()
        expect(tab.locator("#toast")).to_have_text("Copied")
        assert r"Acknowledged by ana\<b\> at 20" in tab.evaluate("navigator.clipboard.readText()")
    server.http.post(path, json={"on": True}).raise_for_status()
    assert server.alarms("ours")[0]["acknowledged_by"] == ANA  # the first keeps it
    assert said in server.command("status", "ours")
    assert r"Acknowledged by ana\<b\> at 20" in server.command("report", run.id)
    server.http.post(path, json={"on": False}).raise_for_status()
    assert server.alarms("ours")[0]["acknowledged_by"] is None


def test_without_sign_in_an_acknowledgement_names_nobody(server, cleanup):
    run = cleanup(PlayedRun(server, "seen by somebody", 2, 20))
    run.stuck = 1
    finding = wait_for(lambda: server.alarms(run.name))[0]
    server.http.post(f"/api/ui/findings/{finding['id']}/acknowledge", json={"on": True})
    finding = server.alarms(run.name)[0]
    assert finding["acknowledged_at"]
    assert finding["acknowledged_by"] is None


def test_a_link_to_another_projects_run_shows_the_page_of_an_unknown_run(team, browser):
    theirs = team.theirs
    with visit(browser, team.server.url, team.people["viewer"]) as tab:

        def seen(path, words):
            status = tab.goto(f"{team.server.url}/{path}").status
            expect(tab.locator("main")).to_contain_text(words)
            return status, tab.title(), tab.locator("main").inner_text()

        for path, words in [
            ("runs/{0}", "Your token shows only the runs of lm"),
            ("runs/{0}/findings/{1}", "Unknown run"),
            ("api/v1/runs/{0}/steps.csv", "See all runs"),
        ]:
            foreign = seen(path.format(theirs.id, theirs.finding_id), words)
            assert foreign == seen(path.format("absent", "absent"), words)
        seen(f"runs/{team.ours.id}/findings/{theirs.finding_id}", "This run has no such finding")


@pytest.mark.parametrize("who", ["owner", "project's admin"])
def test_no_answer_tells_another_projects_id_from_an_unknown_one(team, cleanup, who):
    server, headers = team.server, bearer(team.people[who])
    routes = all_routes(cleanup(Store(f"sqlite:///{server.home}/stallwatch.db")).database)
    routes = [(method, path) for method, path in routes if re.search("{(run|finding)_id", path)]
    routes += [
        ("GET", f"/api/ui/compare?a={team.ours.id}&b={{run_id}}"),
        ("GET", "/api/ui/runs?search={run_id}"),
        ("GET", "/api/ui/alerts/failed?run={run_id}"),
        ("GET", "/api/v1/runs?cursor={run_id}"),
        ("WEBSOCKET", "/api/ui/live/choices?words={run_id}"),
    ]

    def answer(method, template, bad_input, **ids):
        path = re.sub(r"{(\w+)[^}]*}", lambda name: ids.get(name[1], "steps"), template)
        path += ("&" if "?" in path else "?") + "attempt=x" if bad_input else ""
        if method != "WEBSOCKET":
            body = {"on": [] if bad_input else False} if method != "GET" else None
            reply = server.http.request(method, path, headers=headers, json=body)
            return reply.status_code, re.sub(r'"now":[\d.]+', "", reply.text)
        address = server.url.replace("http", "ws") + path
        try:
            with connect(address, proxy=None, additional_headers=headers) as socket:
                return {**json.loads(socket.recv(30)), "now": None}
        except InvalidStatus as refusal:
            return refusal.response.status_code

    for route in routes:
        for bad_input in (False, True):
            foreign = answer(
                *route, bad_input, run_id=team.theirs.id, finding_id=team.theirs.finding_id
            )
            assert foreign == answer(*route, bad_input, run_id="absent", finding_id="absent"), route
