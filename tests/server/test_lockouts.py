import pytest

from stallwatch._core.wire import TOKEN_REVOKED
from stallwatch_server.alerts import batching
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.records import runs, telling
from stallwatch_server.store.team import lockouts, tokens
from support.post import Post


def test_a_revocation_marks_only_the_runs_that_it_cuts_off(store):
    old, new = (store.write(tokens.create, name, "ingest", None, 0)[0] for name in ("old", "new"))

    def report(run_id, token, at=100):
        store.write(lockouts.admit, key := store.join(run_id, at=at), token)
        store.send(key, at=at)
        return key

    cut = report("cut", old)
    report("other", new)
    report("rotated", old, at=0), report("rotated", new)
    report("two tokens", old), report("two tokens", new)
    report("silent before", old)
    store.write(runs.set_silence_reported, store.run("silent before").key, True)
    report("ended", old)
    store.write(runs.set_verdict, store.run("ended"), "finished", None)

    def marked():
        return {run.id for run in store.read(runs.list_runs, 10) if run.token_revoked_at}

    assert store.write(tokens.revoke, old, 101) == 1
    with pytest.raises(RefusedError, match="revoked"):
        store.write(lockouts.admit, cut, old)
    assert marked() == {"cut"}
    report("cut", new, at=200)
    assert marked() == set()
    assert store.write(tokens.revoke, new, 201) == 4


def test_a_revocation_and_an_outage_at_once_are_two_messages(store, cleanup):
    post = Post(store, cleanup)
    slack = post.slack()
    for number, why in enumerate([TOKEN_REVOKED] * 5 + [None] * 4):
        store.join(name := f"job-{number}")
        store.write(telling.queue, store.run(name).key, None, "no_contact", post.now, False, why)
    post.wait(0, batching.LULL_S, 2, 2)
    revoked, lost = (message["text"] for message in slack.messages)
    assert all(words in revoked for words in ("5 runs", "token was revoked"))
    assert all(words in lost for words in ("4 runs", "may be down"))
