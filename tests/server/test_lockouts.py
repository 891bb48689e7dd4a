import pytest

from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.records import runs
from stallwatch_server.store.team import lockouts, tokens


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
