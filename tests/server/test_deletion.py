"""A deleted run vanishes at once and stays gone. Renaming, tags and notes."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace
from websockets.sync.client import connect

from stallwatch._core import wire
from stallwatch_server.store import schema
from stallwatch_server.store.purge import Purge, _rows_of
from stallwatch_server.store.records import deletion
from stallwatch_server.store.series import retention
from support.agents import agent, hello, run_detail, step_table
from support.basics import wait_for
from support.routes import all_routes
from support.storage import Store

NOT_OF_A_RUN = {
    "gpus",
    "gpu_faults",
    "gpu_reviews",
    "retired_hosts",
    "destinations",
    "servers",
    "sessions",
    "tokens",
    "tombstones",
}


def test_the_purge_reaches_every_table_that_holds_something_of_a_run():
    assert {table.name for table in _rows_of(1)} == schema.metadata.tables.keys() - NOT_OF_A_RUN


def test_no_route_shows_a_run_that_waits_for_its_purge(new_server, cleanup):
    server = new_server()
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))
    key = store.join("doomed-id", name="doomed", project="doomed-project", host="doomed-host")
    store.send(key, step_table(0, range(1, 40)), gpus=[wire.Gpu("GPU-doomed", 0)])
    store.fold()
    suspects = [{"rank": 0, "replica": None, "host": "doomed-host", "gpu": 0}]
    finding = store.save("doomed-id", "opened", title="doomed title", suspects=suspects)
    assert "doomed" in server.http.get("/api/ui/runs").text
    # A database that refuses every removal keeps the run in that state.
    holds = [
        f"CREATE TRIGGER hold_{table.name} BEFORE DELETE ON {table.name} "
        "BEGIN SELECT RAISE(IGNORE); END"
        for table in _rows_of(1)
        if table.name not in ("alerts", "run_aliases", "unfolded_chunks")
    ]
    store.write(lambda connection: list(map(connection.exec_driver_sql, holds)))
    assert server.http.delete("/api/v1/runs/doomed-id").status_code == 204
    ids = {"run_id": "doomed-id", "finding_id": finding}
    for method, template in all_routes(store.database):
        path = re.sub(r"{(\w+)[^}]*}", lambda name: ids.get(name[1], "steps"), template)
        if method == "WEBSOCKET" and path != wire.INGEST_PATH:
            with connect(server.url.replace("http", "ws") + path, proxy=None) as page:
                assert "doomed" not in page.recv(30), template
        elif method != "WEBSOCKET":
            reply = server.http.request(method, path, json={"on": True} if method == "POST" else {})
            assert "doomed" not in reply.text, template
            is_about_it = path.startswith("/api/") and re.search("{(run|finding)_id}", template)
            assert not is_about_it or reply.status_code in (404, 422), template
    assert server.get("/api/ui/runs", search="doomed")["counts"]["all"] == 0
    counted = r"stallwatch_(?:runs|gpus|open_findings|alerts|stored_bytes)\b\S* (.*)"
    assert set(re.findall(f"^{counted}", server.http.get("/metrics").text, re.M)) == {"0.0"}


def test_nothing_of_the_old_job_comes_back_but_a_new_launch_may_take_the_id(store):
    def refused(*arguments, **identity):
        with pytest.raises(deletion.DeletedError) as error:
            store.join(*arguments, **identity)
        return error.value

    first = store.join("job", 0, 2, at=10, process_id="first")
    who = hello("node", 1, 2, shared_run_id="job").identity
    store.send(store.join("node", 1, 2, at=10), identity=who, at=11)
    store.send(first, step_table(0, [1]), at=11)
    store.fold()
    store.write(deletion.delete_run, store.run("node").key, 100)
    assert store.read(retention.stored_bytes) == 0
    for _ in ("before the purge", "after it"):
        with pytest.raises(deletion.DeletedError):
            store.send(first, ending=wire.Ending(exit_code=0))
        refused("job", at=500, process_id="first", launched_before_s=0)  # its host has slept
        refused("job", at=99, launched_before_s=0)  # from a spool
        refused("node", at=99)
        refused("job", at=500, launched_before_s=490)  # restarted by its launcher
        refused("job", at=500)  # an older agent does not say
        added = refused("added", at=500, launched_before_s=5, shared_run_id="job")
        assert added.stray.run_id == "added"
        assert store.run("job") is store.run("node") is None
        purge = Purge(store.database, store.writer)
        while purge.remove_slice():
            pass
    store.join("job", at=500, launched_before_s=5)
    assert store.run("job").steps == 0
    refused("job", at=500, launched_before_s=490)


def test_a_node_that_joins_a_deleted_run_goes_with_it_unless_it_has_steps(server):
    with agent(server, hello("gone")):
        nodes = [hello(f"{name}-node", launched_before_s=60) for name in ("late", "busy")]
        server.http.delete("/api/v1/runs/gone").raise_for_status()
    for node, steps in zip(nodes, ([], [step_table(0, [1])]), strict=True):
        with agent(server, node) as rank:
            rank.ask(wire.Batch(1, 1, steps, status=wire.Status(step=len(steps))))
            joined = replace(node.identity, shared_run_id="gone")
            assert rank.ask(wire.Batch(2, 2, identity=joined)).deleted_ago_s > 0
    assert [bool(server.run(name)) for name in ("gone", "late-node", "busy-node")] == [0, 0, 1]


LOOP = """
import os, time, stallwatch
stallwatch.init()
while not os.path.exists("stop"):
    stallwatch.step()
    time.sleep(0.02)
print("trained")
"""


def test_a_running_job_goes_on_keeps_no_spool_and_sync_brings_nothing_back(new_server, new_job):
    server = new_server()
    job = new_job(server)
    (job.folder / "loop.py").write_text(LOOP)
    spool = job.folder / "home/spool"
    command = ("stallwatch", "run", "--run-id", "fixed", "--name", "old", "--", "python", "loop.py")
    job.start(*command, monitored=False)
    wait_for(lambda: server.run("old").get("steps"))
    server.kill()
    wait_for(lambda: len({file.parent for file in spool.rglob("*.*")}) == 2)
    kept = job.folder / "kept"
    shutil.copytree(spool, kept)
    server.start()
    server.http.delete("/api/v1/runs/fixed").raise_for_status()
    wait_for(lambda: "this run was deleted" in job.stderr and not list(spool.rglob("*.*")))
    (job.folder / "stop").touch()
    job.wait()
    assert "trained" in job.stdout
    assert not list(spool.rglob("*.*"))
    assert not server.run("old")

    # The same id for a new job, whose spool is uploaded together with the old one's.
    server.kill()
    job.start(*command[:5], "new", *command[6:], monitored=False).wait()
    server.start()
    job.start("stallwatch", "sync", kept, spool, monitored=False).wait()
    assert "Left out an earlier job of" in job.stdout
    assert [(run["name"], run["steps"]) for run in server.get("/api/v1/runs")["runs"]] == [
        ("new", 0)
    ]


def test_a_name_tags_and_a_note_survive_the_agent_and_can_be_searched(server, command):
    greeting, path = hello("described"), "/api/v1/runs/described"
    words = {"name": "<b>[red]é", "tags": ["50%", "größe"], "note": "line one\nlr was\x1b[2J high"}
    with agent(server, greeting):
        untidy = {**words, "name": f" {words['name']} ", "tags": words["tags"] * 2}
        assert server.http.patch(path, json=untidy).json().items() >= words.items()
    with agent(server, greeting) as again, agent(server, hello("described")):
        again.ask(wire.Batch(1, 1, identity=greeting.identity))
    assert server.http.patch(path, json={}).is_success
    for bad in (
        {"name": " "}, {"name": "a\nb"}, {"name": "x" * 201}, {"tags": ["a,b"]}, {"tags": "a"},
        {"tags": list(map(str, range(21)))}, {"note": "\0"}, {"note": "x" * 2001},
        {"note": "\ud800"}, {"note": float("nan")}, {"project": "other"},
    ):  # fmt: skip
        headers = {"Content-Type": "application/json"}
        assert server.http.patch(path, content=json.dumps(bad), headers=headers).status_code == 422
    assert run_detail(server, "described")["run"].items() >= words.items()
    for search in ("größe", "50% HIGH"):
        [found] = json.loads(command("status", search, "--json", "--server", server.url)[1])["runs"]
        assert found.items() >= words.items()
    report = json.loads(command("report", "described", "--json", "--server", server.url)[1])
    assert report["run"].items() >= words.items()
    assert (report["findings"], report["url"]) == ([], f"{server.url}/runs/described")
    for subcommand in ("status", "report"):
        text = command(subcommand, "described", "--server", server.url)[1]
        assert "größe" in text
        assert "\x1b" not in text
    assert server.http.patch(path, json={"tags": [], "note": ""}).json()["tags"] == []
