"""A Slack bot token, on a clock that the test turns."""

import json

import pytest

from stallwatch_server.alerts import editor
from stallwatch_server.settings import Settings
from stallwatch_server.store.records import findings, runs, telling
from support.post import Post
from support.slack import SlackApi, api_error

KILLED = {"closed_as": "killed", "closed_at": 90, "state": "resolved", "resolved_at": 90}


@pytest.fixture
def post(store, cleanup):
    store.join()
    return Post(store, cleanup)


def test_the_first_message_follows_the_incident_and_the_closing_is_a_reply(post):
    api, store = post.bot(), post.store

    def top_after(pause_s=2):
        post.wait(pause_s)
        return api.threads[0][0].splitlines()[:2]

    own = post.tell(severity="warning", title="Slow")
    assert top_after() == [":warning: *run* (default): Slow", "*Fix:* Look at it."]
    post.tell(None, id=own, severity="warning", title="Slower")
    assert top_after()[0].endswith("Slow")
    assert top_after(editor.RETITLE_AFTER_S)[0].endswith("Slower")
    post.tell(id=own, title="Stuck")
    assert top_after()[0] == ":rotating_light: *run* (default): Stuck"
    store.write(findings.set_acknowledged, own, post.now, "<!here> ada")
    store.write(runs.set_muted, store.run().key, True)
    assert top_after()[1] == "*Status:* Open; acknowledged by &lt;!here&gt; ada; muted"
    store.write(runs.set_muted, store.run().key, False)
    post.restart()
    post.tell("ended", id=own, title="Stuck", **KILLED)
    heading, status = top_after()
    [[_, reply]] = api.threads
    assert heading == ":black_square_for_stop: *run* (default): Stuck"
    closing = status.removeprefix("*Status:* ").partition(";")[0]
    assert closing.startswith("--on-hang ended the ranks after ")
    assert closing in reply
    post.wait(60, 600)
    assert len(api.edited_at) == 4


def test_each_loss_of_contact_has_a_thread_of_its_own(post):
    api = post.bot()
    for event in ("no_contact", "back_in_contact", "no_contact"):
        post.store.write(telling.queue, post.store.run().key, None, event, post.now)
        post.wait(2)
    [first, _], [second] = api.threads
    assert first.startswith(":white_check_mark:")
    assert "*Status:* Back in contact" in first
    assert second.startswith(":warning:")


@pytest.mark.parametrize("refusal", [[], [api_error("cannot_reply_to_message")]])
def test_a_closing_reaches_the_channel_if_the_first_message_was_deleted(post, refusal):
    api = post.bot()
    own = post.tell()
    post.wait(0)
    api.messages.clear()
    api.failures += refusal
    post.tell("resolved", id=own, resolved_at=60)
    post.wait(2, 2, 2)
    [[closing]] = api.threads
    assert "Resolved after" in closing
    tries = api.tries
    post.wait(editor.RETRY_REFUSED_S)
    assert (api.tries, post.failures()) == (tries, [])


def test_errors_that_come_with_http_200_are_errors(post, caplog):
    api = post.bot()
    api.is_member = False
    api.failures += [api_error("service_unavailable"), api_error(f"bad {api.TOKEN}")]
    post.tell()
    seen = []
    for _ in range(3):
        post.restart()
        post.wait(2)
        seen += [error for _, error in post.failures()]
    assert seen == [
        "service_unavailable",
        "refused",
        "not_in_channel (invite the app to the channel)",
    ]
    assert api.TOKEN not in caplog.text + repr(post.routes)


def test_an_edit_waits_as_long_as_slack_asks_and_holds_up_no_alert(post):
    api = post.bot()
    own = post.tell()
    post.wait(0)
    api.failures.append((429, api_error("ratelimited")[1], {"Retry-After": 30}))
    post.store.write(findings.set_muted, own, True)
    post.wait(1)
    post.tell()
    post.wait(1, 28)
    assert (len(api.threads), api.edited_at) == (2, [])
    post.wait(1)
    assert "*Status:* Open; muted" in api.threads[0][0]


def test_alert_test_tries_the_token_and_bad_settings_do_not_quote_it(command, cleanup):
    api = cleanup(SlackApi())
    assert command("alert-test", **api.variables) == (0, "slack-bot: sent\n", "")
    assert "This is a test" in api.threads[0][0]
    no_channel = json.dumps([{"name": "a", "slack_bot_token": api.TOKEN}])
    for name, value, complaint in [
        ("SLACK_BOT_TOKEN", "xoxb-s3cr3t", "not sent: invalid_auth (check the bot token)"),
        ("SLACK_BOT_TOKEN", "xoxb-s3cr3t\né", "SLACK_BOT_TOKEN: expected a Slack bot token"),
        ("SLACK_CHANNEL", "#typo", "not sent: channel_not_found"),
        ("SLACK_CHANNEL", "", "SLACK_CHANNEL: set both this and STALLWATCH_SLACK_BOT_TOKEN"),
        ("ALERT_ROUTES", no_channel, '"slack_bot_token" and "channel" go together'),
    ]:
        code, *said = command("alert-test", **api.variables | {f"STALLWATCH_{name}": value})
        assert code != 0
        assert complaint in "".join(said)
        assert "s3cr3t" not in "".join(said)


def test_a_route_takes_the_apis_address_from_the_settings_unless_it_has_its_own():
    bot = {"slack_bot_token": "xoxb-1", "channel": "#a"}
    routes = [{"name": "a", **bot}, {"name": "b", **bot, "slack_api_url": "http://127.0.0.1/b"}]
    assert Settings(alert_routes=routes).routes[0].url == "https://slack.com/api"
    proxied = Settings(alert_routes=routes, slack_api_url="http://127.0.0.1/a").routes
    assert [route.url for route in proxied] == ["http://127.0.0.1/a", "http://127.0.0.1/b"]
