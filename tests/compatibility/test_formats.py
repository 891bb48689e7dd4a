"""What earlier versions stored still opens, and what they sent is still accepted."""

import json
import lzma
import tarfile

import msgspec
import pytest

from support.basics import wait_for
from support.recordings import (
    FORMATS,
    IN_PARCELS,
    RUN_ID,
    public_view,
    read_conversation,
    say_again,
)


@pytest.fixture(params=sorted(FORMATS.iterdir()), ids=lambda folder: folder.name)
def kept(request):
    return request.param


@pytest.fixture
def expected(kept):
    return json.loads((kept / "expected.json").read_text())


def without_times(rows, columns):
    """Later versions may add columns at the end."""
    return [[*(cells := row.split(",")[:columns])[:4], *cells[5:]] for row in rows]


def assert_tells_the_same_story(server, expected):
    wait_for(lambda: server.run(RUN_ID)["state"] == "failed" and server.alarms(RUN_ID))
    found, columns = public_view(server), expected["steps"][0].count(",") + 1
    assert without_times(found["steps"], columns) == without_times(expected["steps"], columns)
    [now], [then] = found["findings"], expected["findings"]
    assert [now[key] for key in ("kind", "cause", "location")] == [
        then[key] for key in ("kind", "cause", "location")
    ]
    assert [suspect["rank"] for suspect in now["suspects"]] == [1]


def test_the_database_opens_whole(kept, expected, new_server, tmp_path):
    (tmp_path / "kept.db").write_bytes(lzma.decompress((kept / "database.xz").read_bytes()))
    server = new_server("--auth", "--db", f"sqlite:///{tmp_path}/kept.db")
    server.http.headers["Authorization"] = f"Bearer {expected['token']}"
    assert_tells_the_same_story(server, expected)
    assert server.run(RUN_ID).items() >= expected["run"].items()
    assert server.alarms(RUN_ID)[0]["id"] == expected["findings"][0]["id"]
    rolled_up = server.get(f"/api/ui/runs/{RUN_ID}/series/steps", column="step_ms", points=1)
    highest = max(max(line["high"]) for line in rolled_up["columns"]["step_ms"]["lines"])
    assert highest == pytest.approx(max(row["step_ms"] for row in server.steps(RUN_ID)), abs=1e-3)
    if steps := expected.get("steps_in_parcels"):
        assert [row["step"] for row in server.steps(IN_PARCELS)] == steps


def test_the_conversation_is_accepted(kept, expected, new_server):
    server, conversation = new_server(), read_conversation(kept)
    answers = say_again(server, conversation)
    then = [msgspec.msgpack.decode(said) for _, who, said in conversation if who == "server"]
    assert answers[0]["revision"] >= then[0].pop("revision", 0)
    assert answers[0].items() >= then[0].items()
    assert {a.get("seq") for a in answers} == {a.get("seq") for a in then}
    assert {answer["type"] for answer in answers} == {"welcome", "ack"}
    assert_tells_the_same_story(server, expected)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("*/bundles.xz")), ids=lambda p: p.parent.name)
def test_the_bundles_are_accepted(path, new_server):
    server, bundles = new_server(), msgspec.msgpack.decode(lzma.decompress(path.read_bytes()))
    assert {answer["type"] for answer in say_again(server, bundles)} == {"welcome", "acks"}
    assert_tells_the_same_story(server, json.loads(path.with_name("expected.json").read_text()))


def test_the_spool_uploads(kept, expected, new_server, new_job, tmp_path):
    with tarfile.open(kept / "spool.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    server = new_server()
    new_job(server).start("stallwatch", "sync", tmp_path / "spool", monitored=False).wait()
    assert_tells_the_same_story(server, expected)
