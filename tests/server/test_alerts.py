import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from stallwatch._core import wire
from stallwatch._core.findings import Finding, Location, Suspect
from stallwatch_server.alerts import batching, dispatcher
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.settings import Route, Settings
from stallwatch_server.store.records import alerts, findings, runs, telling
from support.agents import agent, hello
from support.basics import free_port, wait_for
from support.manual import examples
from support.post import Post
from support.slack import Receiver
from support.storage import Store

STUCK = wire.Status(quiet_s=100, since_step_s=100)


@pytest.fixture
def post(store, cleanup):
    store.join(name="resnet", project="vision", owner="ada")
    return Post(store, cleanup)


def events(receiver):
    return [message["event"] for message in receiver.messages]


def test_an_alert_that_awaits_a_profile_goes_out_later_and_has_the_line(post):
    slack, run_key = post.slack(), post.store.run().key
    finding = Finding(
        kind="straggler", cause="host", severity="warning", title="t", advice="", id="a"
    )
    key = post.store.write(findings.save, run_key, None, finding)
    post.store.write(telling.queue, run_key, key, "opened", post.now, True)
    post.wait(telling.HOLD_S - 1)
    assert not slack.messages
    located = dataclasses.replace(finding, location=Location("train.py", 17, "upload"))
    post.store.write(findings.save, run_key, None, located)
    post.wait(1, 60)
    [message] = slack.messages
    assert "train.py:17" in json.dumps(message)


def test_an_incident_on_1024_ranks_is_one_whole_message_and_one_more_at_its_end(post):
    slack = post.slack()
    finding = {
        "suspects": [Suspect(rank, None, f"node-{rank // 8}", rank % 8) for rank in range(1024)],
        "location": Location("/src/train.py", 42, "main", "loss.backward()"),
        "evidence": {"stalled_s": 45, "gpu_hours_lost": 12.8},
    }
    finding_id = post.tell(**finding)
    post.wait(0)
    post.tell("resolved", id=finding_id, resolved_at=300, **finding)
    post.wait(0, 0.5, 0.5, 1)
    opened, resolved = (message["text"].splitlines() for message in slack.messages)
    assert opened == [
        ":rotating_light: *resnet* (vision, ada): Rank 1 is stuck",
        "*Suspects:* ranks 0-1023 on 128 hosts",
        "*Line:* `/src/train.py:42` `loss.backward()`",
        "*Fix:* Look at it.",
        "*Cost:* stalled for 45 s, 12.80 GPU-hours lost",
        f"<http://sw/runs/run/findings/{finding_id}|Open in Stallwatch>",
    ]
    assert "Resolved after 5 min: Rank 1 is stuck" in resolved[0]


def test_users_text_mentions_nobody_and_fits(post):
    slack, loud = post.slack(), "<!channel> @here <@U1> `&`\n" * 400
    post.store.join("loud", name=loud[:200], project=loud[:200], owner=loud[:200])
    text = {"title": loud, "advice": loud, "location": Location(loud, 1, loud, loud)}
    for count in (1, 30):
        for _ in range(count):
            post.tell(run_id="loud", kind="crash", suspects=[Suspect(0, host=loud)], **text)
        post.wait(1)
    assert len(slack.messages) == 2
    for message in slack.messages:
        assert len(message["text"]) <= 2000
        assert "&lt;!channel&gt;" in message["text"]
        assert not [word for word in ("<!", "<@", "@here") if word in json.dumps(message)]


def test_routes_take_their_projects_and_severities(post):
    everything, pager = post.webhook("all"), post.webhook("pager", severity="critical")
    speech = post.webhook("speech", projects=["speech"])
    mild, worsening = post.tell(severity="warning"), post.tell(severity="warning")
    post.wait(0, 0)
    post.tell(id=worsening)
    post.wait(0)
    post.tell("resolved", id=mild, severity="warning")
    post.tell("resolved", id=worsening)
    post.wait(0, 0, 0)
    assert events(everything) == ["opened", "opened", "resolved", "resolved"]
    assert events(pager) == ["opened", "resolved"]
    assert {message["finding"]["id"] for message in pager.messages} == {worsening}
    assert not speech.tries


def test_the_manuals_check_accepts_the_signature_and_no_other(post):
    hook, manual = post.webhook(), {}
    post.tell(suspects=[Suspect(1, host="node")])
    post.wait(0)
    exec(examples("how-to/get-alerts.md", "Verify a webhook's signature", "python")[0], manual)
    [(headers, body)] = hook.requests
    assert manual["is_genuine"](headers, body, "key")
    assert not manual["is_genuine"](headers, body, "other")
    assert not manual["is_genuine"](headers, body + b" ", "key")
    assert hook.messages[0]["finding"]["suspects"][0]["host"] == "node"


def test_a_flood_of_warnings_is_folded_and_holds_up_nothing_grave(post):
    slack = post.slack()
    for _ in range(20):
        post.tell(kind="slowdown", severity="warning")
        post.wait(1)
    assert len(slack.messages) == dispatcher.BUSY_MESSAGES
    post.tell(kind="crash", title="The worst")
    post.wait(0, batching.BUSY_WAIT_S, 1)
    worst, *digests = (message["text"].splitlines() for message in slack.messages[-3:])
    assert (worst[0].endswith("The worst"), worst[1]) == (True, "*Fix:* Look at it.")
    assert [(digest[0], len(digest)) for digest in digests] == [
        ("*8 alerts from 1 run*", 9),
        ("*2 alerts from 1 run*", 3),
    ]
    post.wait(2 * dispatcher.BUSY_WINDOW_S)
    post.tell(kind="slowdown", severity="warning")
    post.wait(0)
    assert "*Fix:*" in slack.messages[-1]["text"]


def test_muting_silences_a_finding_or_a_run_and_nothing_else(post):
    hook, store = post.webhook(), post.store
    store.join("other")
    muted, heard = post.tell(), post.tell()
    unheard = post.tell(run_id="other")
    store.write(findings.set_muted, muted, True)
    store.write(runs.set_muted, store.run("other").key, True)
    post.wait(0, 0, 0)
    store.write(runs.set_muted, store.run("other").key, False)
    post.tell("resolved", "other", id=unheard)
    later = post.tell(run_id="other")
    post.wait(0, 0)
    assert [message["finding"]["id"] for message in hook.messages] == [heard, later]


def test_delivery_backs_off_honours_retry_after_and_keeps_its_order(post):
    slack = post.slack()
    slack.failures += [500, 503, (429, "rate_limited", {"Retry-After": 30})]
    post.tell("resolved", id=post.tell())
    for pause_s, tries in [(0, 1), (0.5, 1), (0.5, 2), (1.5, 2), (0.5, 3), (29, 3), (1, 4), (1, 5)]:
        post.wait(pause_s)
        assert slack.tries == tries
    assert ["Resolved" in message["text"] for message in slack.messages] == [False, True]
    assert not post.failures()


def test_failures_are_shown_without_their_urls(post, caplog):
    archived, echo = post.slack("archived"), post.webhook("echo")
    archived.failures.append((410, "channel_is_archived", {}))
    echo.failures.append((404, "Cannot POST /services/secret", {}))
    post.routes.append(Route(name="down", slack=f"http://127.0.0.1:{free_port()}/secret"))
    post.tell()
    post.wait(0, 10)
    assert (archived.tries, echo.tries) == (1, 1)
    assert sorted(post.failures()) == [
        ("archived", "HTTP 410 channel_is_archived"),
        ("down", "no answer (connection refused)"),
        ("echo", "HTTP 404"),
    ]
    assert not post.failures(["speech"])
    assert "archived" in caplog.text
    assert "secret" not in caplog.text
    post.tell()
    post.wait(1, 1, 2 * 86_400)
    assert {name for name, _ in post.failures()} == {"down"}


def test_each_alert_is_sent_by_one_server_and_a_dead_ones_claim_runs_out(post, cleanup):
    hook = post.webhook()
    told = [post.tell() for _ in range(8)]
    post.dispatcher.route_new()
    assert post.store.write(alerts.claim, "hook", [], post.now, dispatcher.CLAIM_S)
    post.wait(dispatcher.CLAIM_S - 1)
    assert not hook.tries
    post.now += 1

    def work(own):
        for _ in told:
            own.deliver(post.routes[0])

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, [post.dispatcher, post.dispatcher_on(cleanup(Store(post.store.url)))]))
    post.wait(*[0] * len(told))
    assert [message["finding"]["id"] for message in hook.messages] == told


def test_a_run_that_stays_out_of_contact_is_reported_as_that(store, cleanup):
    post = Post(store, cleanup)
    hook, key = post.webhook(), store.join(at=post.now)
    store.send(key, at=post.now, status=wire.Status(step=7))
    post.now += 1000  # the server was down
    judge = Judge(store.database, store.writer, Thresholds(), post.now)

    def judge_after(pause_s):
        judge.judge_all(post.now + pause_s)
        post.wait(pause_s)
        return store.run().state, events(hook)

    assert judge_after(10) == ("running", [])
    assert judge_after(45) == ("no_contact", [])
    assert judge_after(10) == judge_after(100) == ("no_contact", ["no_contact"])
    assert hook.messages[0]["title"] == "Out of contact since step 7"
    store.send(key, at=post.now, status=wire.Status(step=8))
    assert judge_after(0) == judge_after(1) == ("running", ["no_contact", "back_in_contact"])
    assert not store.read(findings.findings_of, store.run().key)


def test_a_waiting_alert_survives_a_kill_and_a_failed_one_reaches_the_dashboard(
    new_server, slack, cleanup
):
    gone = cleanup(Receiver())
    gone.failures += [(404, "no_service", {})] * 2
    slack.failures += [500] * 100
    routes = json.dumps([{"name": "old channel", "slack": gone.url}])
    server = new_server(STALLWATCH_SLACK_WEBHOOK=slack.url, STALLWATCH_ALERT_ROUTES=routes)
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))
    with agent(server, hello("stuck")) as stuck:
        stuck.ask(wire.Batch(100, 1, status=STUCK))
        [failure] = wait_for(
            lambda: [
                a for a in server.get("/api/ui/alerts/failed")["alerts"] if a["state"] == "failed"
            ]
        )
    wait_for(lambda: store.read(alerts.destination_named, "slack").failures)
    server.kill()
    store.write(alerts.release, "slack", 0, alerts.Destination())  # skips a claim's 40 s
    slack.failures.clear()
    server.start()
    [finding] = server.alarms("stuck")
    assert finding["id"] in wait_for(lambda: slack.messages)[0]["text"]
    assert failure == failure | {
        "run_id": "stuck",
        "finding_id": finding["id"],
        "destination": "old channel",
        "error": "HTTP 404 no_service",
    }
    kept = b"".join(file.read_bytes() for file in server.home.iterdir() if file.is_file())
    assert b"services/secret" not in kept


def test_alert_test_says_what_arrived(command, slack, cleanup):
    hook = cleanup(Receiver())
    hook.failures.append((403, "invalid_token", {}))
    destinations = {
        "STALLWATCH_SLACK_WEBHOOK": slack.url,
        "STALLWATCH_WEBHOOK": hook.url,
        "STALLWATCH_WEBHOOK_SECRET": "key",
    }
    report = "slack: sent\nwebhook: not sent: HTTP 403 invalid_token\n"
    assert command("alert-test", **destinations) == (1, report, "")
    assert "This is a test" in slack.messages[0]["text"]
    assert command("alert-test", "webhook", **destinations) == (0, "webhook: sent\n", "")
    assert "no destination is set" in command("alert-test")[2]


def test_a_standard_webhooks_library_verifies_a_message(post):
    hook = post.webhook()
    post.tell(title="Rank 1 is stuck in données.py")
    post.wait(0)
    [(headers, body)] = hook.requests
    assert Webhook(b"key").verify(body, dict(headers))["id"] == headers["webhook-id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(b"other").verify(body, dict(headers))


def test_the_end_of_a_run_is_told_once_to_those_who_asked(post):
    quiet, other = post.slack("quiet"), post.slack("other", at_end=True, projects=["speech"])
    slack, hook = post.slack(at_end=True), post.webhook(at_end=True, severity="critical")
    store, began = post.store, post.now
    judge = Judge(store.database, store.writer, Thresholds(), 0)

    def settle(rank, *tables, **reports):
        store.send(rank, *tables, at=post.now, **reports)
        for pause_s in (1, 11, 2):
            judge.judge_all(post.now + pause_s)
            post.wait(pause_s, 1)

    store.write(runs.set_muted, store.run().key, True)  # the fixture's run goes out of contact
    rank = store.join("job", at=began)
    post.now += 600
    losses = wire.Table("logged", "0", [1.0, 2.0], {"loss": [3.0, 0.25]}, [1, 1200])
    settle(rank, losses, status=wire.Status(1200), ending=wire.Ending(exit_code=0))
    settle(rank, testimony=wire.Testimony("gone", exit_code=0))  # a late word
    [message] = slack.messages
    assert message["text"].startswith(":checkered_flag: *job*")
    assert "Finished after 10 min and 1,200 steps; last loss 0.25" in message["text"]

    rank = store.join("job", at=post.now)  # requeued
    losses = wire.Table("logged", "0", [1.0], {"loss": [float("nan")]}, [5])
    error = wire.Error("ValueError", "<!channel> bad batch")
    settle(rank, losses, status=wire.Status(5), ending=wire.Ending(exit_code=1, error=error))
    assert events(hook) == ["finished", "opened", "failed"]
    text = slack.messages[-1]["text"]
    assert "Failed with 1 finding after 11 min, 1,205 steps and 2 attempts; last loss NaN" in text
    assert "*Ended with:*" in text
    assert "&lt;!channel&gt; bad batch" in text
    ending = hook.messages[-1]["ending"]
    assert ending["loss"] == {"name": "loss", "step": 5, "value": None}
    assert [finding["kind"] for finding in ending["findings"]] == ["crash"]
    assert not other.messages
    assert not any("after" in message["text"].split("\n")[0] for message in quiet.messages)


def test_one_setting_asks_for_the_end_on_every_route_that_does_not_say():
    routes = [{"name": "pager", "slack": "http://127.0.0.1/a", "at_end": False}]
    given = {"slack_webhook": "http://127.0.0.1/b", "alert_routes": routes}
    assert [route.at_end for route in Settings(**given).routes] == [False, False]
    assert [route.at_end for route in Settings(**given, alert_at_end=True).routes] == [False, True]
