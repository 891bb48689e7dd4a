"""One cause in many runs, on a clock that the test turns."""

import pytest

from stallwatch._core.findings import Location
from stallwatch_server.alerts import batching
from stallwatch_server.store.records import telling
from support.post import Post

RUNS = [f"job-{number}" for number in range(12)]
CRASH = {"kind": "crash", "cause": "exception"}


@pytest.fixture
def post(store, cleanup):
    for name in (*RUNS, "other"):
        store.join(name)
    return Post(store, cleanup)


def crash(post, name, event="opened", **fields):
    title = f"Rank {len(name)} raised OSError: no such file '/data/{name}'"
    return post.tell(event, name, **CRASH, title=title, **fields)


def first_lines(slack):
    return [message["text"].split("\n")[0] for message in slack.messages]


def test_crashes_that_trickle_in_make_one_message_and_so_do_their_closings(post):
    slack, ids = post.slack(), {}
    for name in RUNS:
        ids[name] = crash(post, name)
        post.wait(1.5)
    post.tell(run_id="other", **CRASH, title="Rank 0 raised KeyError: 'label'")
    post.wait(batching.LULL_S, 1)
    for name in RUNS:
        crash(post, name, "resolved", id=ids[name], closed_as="restarted", resolved_at=60)
        post.wait(1.5)
    post.wait(batching.LULL_S, 60)
    unrelated, shared, closing = (message["text"].splitlines() for message in slack.messages)
    assert unrelated[0].endswith("*other* (default): Rank 0 raised KeyError: 'label'")
    assert shared[:3] == [
        ":rotating_light: *12 runs*, such as *job-0* (default): "
        "Rank 5 raised OSError: no such file '/data/job-0'",
        "*Fix:* Look at it.",
        f"*Runs:* {', '.join(RUNS[:-1])} and job-11",
    ]
    assert closing[0].startswith(":white_check_mark: *12 runs*, such as *job-0* (default): Train")


def test_a_storm_that_never_pauses_is_still_told(post):
    slack = post.slack()
    for name in RUNS:
        crash(post, name)
        post.wait(batching.LONGEST_GATHERING_S / len(RUNS))
    assert ["*12 runs*" in line for line in first_lines(slack)] == [True]


@pytest.mark.parametrize("kind", ["slack", "bot", "webhook"])
@pytest.mark.parametrize("storm", ["one crash", "unlike crashes", "lost contact", "one hang"])
def test_an_unrelated_hang_goes_first_and_in_full(post, kind, storm):
    receiver = getattr(post, kind)()
    for name, letter in zip(RUNS, "abcdefghijkl", strict=True):
        if storm == "one crash":
            crash(post, name)
        elif storm == "unlike crashes":
            post.tell(run_id=name, **CRASH, title=f"Rank 0 raised ValueError: {letter}")
        elif storm == "one hang":
            post.tell(run_id=name, location=Location("data.py", 3, "read"))
        else:
            post.store.write(telling.queue, post.store.run(name).key, None, "no_contact", post.now)
    post.now += batching.LONGEST_GATHERING_S
    post.tell(run_id="other", location=Location("train.py", 42, "main"))
    post.wait(0)
    [message] = receiver.messages
    assert "Look at it." in str(message)
    assert "train.py" in str(message)
    post.wait(*[1] * len(RUNS))
    assert [name for name in RUNS if name not in str(receiver.messages)] == []
    if kind != "webhook" and storm != "unlike crashes":
        assert len(receiver.messages) == 2


def test_a_storm_is_one_thread_that_counts_what_is_over(post):
    api, keys = post.bot(), [post.store.run(name).key for name in RUNS]
    for event, some in [("no_contact", keys), ("back_in_contact", keys[:5])]:
        for key in some:
            post.store.write(telling.queue, key, None, event, post.now)
        post.wait(0, batching.LULL_S, 2)
    [[first, reply]] = api.threads
    assert first.startswith(":warning: *12 runs*")
    assert "*Status:* 7 open; 5 over" in first
    assert reply.startswith(":white_check_mark: *5 runs*")
