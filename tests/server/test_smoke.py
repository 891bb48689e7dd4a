"""A job's way through the whole product. It needs no torch, so the oldest libraries run it too."""

import re
import subprocess

from support.agents import run_detail
from support.basics import BIN, clean_environment, free_port
from support.routes import all_routes


def test_a_hang_is_told_and_every_command_and_route_answers(new_server, new_job, store, slack):
    server = new_server("--db", store.url, STALLWATCH_SLACK_WEBHOOK=slack.url)
    job = new_job(server).write("""
        import threading, time, stallwatch
        for step in range(40):
            print("step", step)
            stallwatch.log(loss=float("nan") if step == 7 else 1 / (step + 1))
            stallwatch.step()
        with stallwatch.phase("upload", stall_after=1):
            threading.Event().wait()  # <- here
    """)
    job.start(flags=["--on-hang", "kill"]).wait(86)
    job.until(lambda: f"train.py:{job.marked_line}" in str(slack.messages))
    run_id = job.until_state("failed")["id"]
    assert len(server.steps(job.name)) == 40
    assert run_detail(server, run_id)["verdict"]["tone"] == "critical"

    offline = new_job().write("import stallwatch; stallwatch.step(); 1 / 0")
    offline.start(flags=["--server", f"127.0.0.1:{free_port()}"]).wait(1)
    environment = clean_environment(offline.folder / "home", STALLWATCH_SERVER=server.url)
    for words, expected in [
        (["sync"], "Uploaded"),
        (["status"], job.name),
        (["report", run_id], "threading.Event().wait()"),
        (["compare", job.name, offline.name], offline.name),
        (["explain", offline.folder / "err"], "ZeroDivisionError"),
        (["token", "create", "--role", "viewer", "--db", store.url], "sw_"),
    ]:
        done = subprocess.run([BIN / "stallwatch", *words], env=environment, capture_output=True)
        assert expected in done.stdout.decode(), done.stderr

    ids = {"run_id": run_id, "finding_id": server.alarms(job.name)[0]["id"]}
    for method, template in all_routes(store.database):
        if method == "GET":
            path = re.sub(r"{(\w+)[^}]*}", lambda name: ids.get(name[1], "steps"), template)
            reply = server.http.get(path, params={"column": "step_ms", "a": run_id, "b": run_id})
            assert reply.status_code < 500, path
    assert server.get("/healthz")["failing_rules"] == []
    assert server.http.delete(f"/api/v1/runs/{run_id}").status_code == 204
