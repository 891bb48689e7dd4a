import json
import socket
import subprocess
import time

import psycopg
import pytest
from fastapi.testclient import TestClient

from stallwatch._core import wire
from stallwatch_server.api.health import UNHEALTHY_AFTER_S
from stallwatch_server.app import create_app
from stallwatch_server.commands.configuration import read_settings
from stallwatch_server.settings import DEFAULT_PORT, Settings
from stallwatch_server.store.database import Database
from support.agents import agent, hello, step_table
from support.basics import free_port, system_program, wait_for
from support.manual import listed
from support.storage import Store

HOOK = "http://127.0.0.1:1/hunter2"


def routes(*entries):
    return {"STALLWATCH_ALERT_ROUTES": json.dumps(entries)}


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--port", "http"], {}, "--port: Input should be a valid integer"),
        (["--public-url", "ftp://x"], {}, "--public-url: expected an address like"),
        (["--db", "hunter2"], {}, "must look like sqlite:"),
        (["--db", "mysql://me:hunter2@127.0.0.1/x"], {}, "must look like sqlite:"),
        (["--db", "sqlite:////dev/null/x.db"], {}, "cannot open the database /dev/null/x.db"),
        ([], {"STALLWATCH_HOME": "/dev/null/home"}, "cannot write to /dev/null/home"),
        ([], {"STALLWATCH_AUTH": "maybe"}, "STALLWATCH_AUTH: "),
        ([], {"STALLWATCH_MAX_SIZE_GIB": "nan"}, "STALLWATCH_MAX_SIZE_GIB: "),
        ([], {"STALLWATCH_SLACK_WEBHOOK": "hunter2"}, "expected an http or https URL"),
        ([], {"STALLWATCH_WEBHOOK": HOOK}, "also set STALLWATCH_WEBHOOK_SECRET"),
        ([], {"STALLWATCH_ALERT_ROUTES": HOOK}, "STALLWATCH_ALERT_ROUTES: expected JSON"),
        ([], routes({"name": "a", "webhook": HOOK}), 'entry 1: "webhook" and "secret"'),
        ([], routes({"name": "a", "slack": HOOK, "project": "b"}), "entry 1, project: Extra"),
        ([], routes(*[{"name": "a", "slack": HOOK}] * 2), "two routes are named 'a'"),
    ],
)
def test_a_wrong_setting_gets_one_line_without_secrets(command, flags, variables, message):
    code, _, error = command("serve", "--port", 0, *flags, **variables)
    assert code in (1, 2)
    assert message in error
    assert error.count("\n") == 1
    assert "hunter2" not in error


def test_a_busy_port_an_absent_database_and_a_foreign_file_get_one_line(command, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", taken.getsockname()[1]], "Address already in use; see --host and --port"),
            (["--db", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/x"], "Connection refused"),
            (["--db", f"sqlite:///{tmp_path}/notes.txt"], "file is not a database"),
        ]:
            code, _, error = command("serve", "--port", 0, *flags)
            assert (code, error.count("\n")) == (1, 1)
            assert message in error
            assert "hunter2" not in error


def test_the_port_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("STALLWATCH_PORT", "tcp://stallwatch.example:80")
    assert read_settings({}).port == DEFAULT_PORT


def test_people_acknowledge_mute_ask_for_stacks_and_delete(server, cleanup):
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))
    with agent(server, hello("handled")) as rank:
        finding = f"/api/ui/findings/{store.save('handled')}"
        for on in (True, False):
            for path in (f"{finding}/acknowledge", f"{finding}/mute", "/api/ui/runs/handled/mute"):
                server.http.post(path, json={"on": on}).raise_for_status()
            [found] = server.findings("handled")
            assert bool(found["acknowledged_at"]) == found["muted"] == on
            assert server.run("handled")["muted"] == on
        assert server.http.post(f"{finding}/mute", json={}).status_code == 422
        server.http.post("/api/ui/runs/handled/stacks").raise_for_status()
        assert rank.ask(wire.Batch(1, 1, [step_table(0, [1])])).stack_requests == 1
        assert server.http.delete("/api/v1/runs/handled").status_code == 204
        assert rank.ask(wire.Batch(2, 2)).reason == "the run was deleted"
    assert not server.runs("handled")
    assert server.http.delete("/api/v1/runs/handled").status_code == 404
    assert server.http.post(f"{finding}/mute", json={"on": True}).status_code == 404


def test_promtool_accepts_the_metrics_and_the_manual_lists_them(server, cleanup):
    promtool = system_program("promtool", package="prometheus")
    readings = {"utilization_percent": [10, 80], "memory_used_mib": [1, 2], "power_w": [9, None]}
    tables = [wire.Table("gpu", "GPU-a", [0, 1], readings)]
    with agent(server, hello("metered", host='odd "host"\n')) as rank:
        rank.ask(wire.Batch(1, 1, tables, gpus=[wire.Gpu("GPU-a", 3)], status=wire.Status()))
        cleanup(Store(f"sqlite:///{server.home}/stallwatch.db")).save("metered", kind="memory")
        text = server.http.get("/metrics").text
    subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)
    labels = r'{gpu="3",host="odd \"host\"\n"}'
    assert f"stallwatch_gpu_utilization_ratio{labels} 0.8\n" in text
    assert f"stallwatch_gpu_memory_used_bytes{labels} 2.097152e+06\n" in text
    assert f"stallwatch_gpu_power_watts{labels}" not in text
    assert 'stallwatch_open_findings{kind="memory",severity="critical"} 1.0' in text
    assert "metered" not in text
    names = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE stallwatch")]
    assert set(names) == listed("reference/api.md", "Prometheus metrics")


def test_the_api_page_loads_nothing_else(server, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{server.url}/docs")
    headings = page.get_by_role("heading").all_inner_texts()
    assert {"GET /api/v1/runs", "DELETE /api/v1/runs/{run_id}", "Finding"} <= set(headings)
    assert not [heading for heading in headings if "/api/ui" in heading]
    assert requests == [f"{server.url}/docs"]


def test_a_running_server_applies_its_retention(new_server, tmp_path, cleanup):
    store = cleanup(Store(f"sqlite:///{tmp_path}/old.db"))
    store.send(store.join(), step_table(0, [1, 2]), at=time.time() - 3 * 86_400)
    store.fold()
    server = new_server("--db", store.url, STALLWATCH_KEEP_RAW_DAYS=2)
    wait_for(lambda: not server.steps("run"))
    chart = server.get("/api/ui/runs/run/series/steps", column="step_ms")
    assert chart["columns"]["step_ms"]["lines"][0]["mean"] == [15]


def test_postgresql_without_a_table_is_unhealthy_until_it_is_back(new_server, postgres):
    url = postgres.empty_database()
    server = new_server("--db", url)
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("ALTER TABLE servers RENAME TO mislaid")
        wait_for(lambda: server.http.get("/healthz").status_code == 503)
        assert server.http.get("/healthz").json()["damage"] == "the database has lost a table"
        admin.execute("ALTER TABLE mislaid RENAME TO servers")
    wait_for(lambda: server.http.get("/healthz").is_success)
    assert server.log.count("Restore the database") == 1


def test_a_server_that_cannot_write_is_unhealthy(tmp_path, cleanup):
    app = create_app(
        Settings(), cleanup(Database(f"sqlite:///{tmp_path}/test.db")), "http://unused"
    )
    cleanup(app.state.services.writer)
    http = TestClient(app, "http://localhost")
    assert http.get("/healthz").status_code == 200
    app.state.services.presence.checked_in_at -= UNHEALTHY_AFTER_S
    assert http.get("/healthz").status_code == 503
