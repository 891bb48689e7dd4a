"""Destinations that refuse, are down or are slow, on a clock that the test turns."""

import threading

import pytest
import sqlalchemy as sa

from stallwatch_server.alerts import dispatcher, exchange
from stallwatch_server.store.records import alerts, telling, undelivered
from support.basics import wait_for
from support.post import Post

ARCHIVED = (410, "channel_is_archived", {})


@pytest.fixture
def post(store, cleanup):
    store.join()
    return Post(store, cleanup)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(exchange, "SLOW_S", 0.3)
    monkeypatch.setattr(exchange, "LIMIT_S", 1.0)


def listed(post):
    return post.store.read(undelivered.failures, None, post.now)


def retry(post):
    post.store.write(undelivered.requeue, [failure.key for failure in listed(post)], post.now)


def dismiss(post):
    post.store.write(undelivered.dismiss, [failure.key for failure in listed(post)])


def headlines(slack):
    return [message["text"].split("\n")[0].split(": ", 2)[-1] for message in slack.messages]


def test_all_that_waits_is_listed_from_the_first_failed_try_until_it_arrives(post):
    slack = post.slack()
    slack.failures.append(503)
    post.tell(title="a")
    post.wait(0)
    post.tell(title="b")
    post.wait(0.5)
    assert [(f.title, f.run_name, f.state, f.error) for f in listed(post)] == [
        ("b", "run", "waiting", "HTTP 503"),
        ("a", "run", "waiting", "HTTP 503"),
    ]
    post.wait(0.5, 1)
    assert (headlines(slack), listed(post)) == (["a", "b"], [])


@pytest.mark.parametrize("occasion", ["a later success", "a restart", "time"])
def test_a_refused_alert_goes_again_by_itself_only_if_it_is_still_news(post, occasion):
    slack = post.slack()
    slack.failures += [ARCHIVED] * 2
    post.tell(title="goes on")
    over = post.tell(title="over")
    post.wait(0, 1)
    post.tell("resolved", id=over, title="over")
    post.wait(1, 1)
    assert slack.tries == 2
    if occasion == "a later success":
        post.tell(title="later")
    elif occasion == "a restart":
        post.restart()
    post.wait(dispatcher.RETRY_REFUSED_S if occasion == "time" else 1, 1, 1, 1)
    assert [title for title in headlines(slack) if title != "later"] == ["goes on"]
    assert [(failure.title, failure.is_over) for failure in listed(post)] == [("over", True)]


def test_a_closing_follows_its_opening_however_late_that_is_retried(post):
    slack = post.slack()
    slack.failures += [500] * 2
    post.tell("resolved", id=post.tell())
    post.wait(0, 1, alerts.GIVE_UP_S)
    assert [failure.state for failure in listed(post)] == ["failed"]
    retry(post)
    slack.failures.append(ARCHIVED)
    post.wait(1, 1, 1)
    assert not slack.messages
    retry(post)
    post.wait(1, 1, 1)
    assert ["Resolved" in message["text"] for message in slack.messages] == [False, True]
    assert not listed(post)


@pytest.mark.parametrize("failure", [ARCHIVED, 500])
def test_a_dismissed_alert_is_never_sent_and_nor_is_its_closing(post, failure):
    slack = post.slack()
    slack.failures.append(failure)
    finding_id = post.tell()
    post.wait(0)
    opening = listed(post)[0].key
    post.tell("resolved", id=finding_id)
    post.dispatcher.route_new()
    post.store.write(undelivered.dismiss, [opening])
    post.restart()
    post.wait(1, 1, dispatcher.RETRY_REFUSED_S)
    assert (slack.tries, listed(post)) == (1, [])


def test_an_old_all_clear_cannot_be_sent_after_a_newer_alarm(post):
    slack, run_key = post.slack(), post.store.run().key
    for event, failures in [("no_contact", []), ("back_in_contact", [404]), ("no_contact", [])]:
        slack.failures += failures
        post.store.write(telling.queue, run_key, None, event, post.now)
        post.wait(1)
    post.wait(1, dispatcher.RETRY_REFUSED_S)
    assert (headlines(slack), listed(post)) == (["Out of contact since step 0"] * 2, [])


@pytest.mark.parametrize("kind", ["slack", "bot"])
@pytest.mark.parametrize("slowness", [{"delay_s": 60}, {"trickle_s": 0.2}])
def test_a_message_that_slack_took_without_answering_goes_once(post, impatient, kind, slowness):
    slack = getattr(post, kind)()
    vars(slack).update(slowness)
    finding_id = post.tell()
    post.wait(0)
    slack.delay_s = slack.trickle_s = 0
    post.restart()
    post.wait(dispatcher.CLAIM_S, dispatcher.RETRY_REFUSED_S)
    assert (slack.tries, [failure.state for failure in listed(post)]) == (1, ["unconfirmed"])
    dismiss(post)
    post.tell("resolved", id=finding_id)
    post.wait(1)
    assert (slack.tries, listed(post)) == (2, [])


def test_a_webhook_that_does_not_answer_gets_the_same_id_again(post, impatient):
    hook = post.webhook()
    hook.delay_s = 60
    post.tell()
    post.wait(0)
    hook.delay_s = 0
    post.wait(1, 1)
    first, second = hook.messages
    assert first["id"] == second["id"]


def test_a_server_that_stops_or_dies_while_it_waits_leaves_nothing_to_send_again(post, monkeypatch):
    monkeypatch.setattr(exchange, "SLOW_S", 0.3)
    slack, stopping, store = post.slack(), threading.Event(), post.store
    slack.delay_s = 600
    post.tell()
    post.dispatcher.route_new()
    first = dispatcher.Dispatcher(store.database, store.writer, [], "", lambda: post.now, stopping)
    sending = threading.Thread(target=first.deliver, args=post.routes)
    sending.start()
    wait_for(lambda: store.read(alerts.count_by_state, None) == {"unconfirmed": 1})
    post.wait(dispatcher.CLAIM_S)  # another server takes over
    stopping.set()
    sending.join(exchange.LIMIT_S / 2)
    assert (sending.is_alive(), slack.tries) == (False, 1)


def test_a_message_is_not_sent_again_because_the_database_was_away_afterwards(post, monkeypatch):
    def away(*arguments):
        raise sa.exc.OperationalError("", None, OSError())

    slack = post.slack()
    post.tell()
    with monkeypatch.context() as patch, pytest.raises(sa.exc.OperationalError):  # noqa: PT012
        patch.setattr(alerts, "release", away)
        post.wait(0)
    post.wait(dispatcher.CLAIM_S, 1)
    assert slack.tries == 1
