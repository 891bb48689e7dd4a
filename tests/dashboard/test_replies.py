import inspect
import threading
import typing

import pytest
from fastapi import Response
from fastapi.routing import APIRoute, APIWebSocketRoute, iter_route_contexts
from fastapi.testclient import TestClient
from pydantic import BaseModel

from stallwatch._core import wire
from stallwatch._core.columns import CHARTS
from stallwatch._core.findings import Finding
from stallwatch_server import clock
from stallwatch_server.access.projects import ANYONE
from stallwatch_server.api.replies import RunList
from stallwatch_server.api.ui import fleet, push, run_detail, run_list
from stallwatch_server.app import create_app
from stallwatch_server.gpus.survey import Surveyor
from stallwatch_server.settings import Settings
from stallwatch_server.store.records import findings, runs
from support.storage import Store


@pytest.fixture
def store(tmp_path, cleanup):
    return cleanup(Store(f"sqlite:///{tmp_path}/test.db"))


@pytest.fixture
def http(store, cleanup):
    app = create_app(Settings(), store.database, "http://unused")
    cleanup(app.state.services.writer)
    return TestClient(app, "http://localhost")


def test_every_route_has_a_typed_reply(http):
    for context in iter_route_contexts(http.app.routes):
        route = context.original_route
        if not isinstance(route, APIRoute | APIWebSocketRoute) or route.path == wire.INGEST_PATH:
            continue
        reply = inspect.signature(route.endpoint, eval_str=True).return_annotation
        for kind in (
            () if getattr(route, "status_code", 0) == 204 else typing.get_args(reply) or [reply]
        ):
            assert inspect.isclass(kind), route.path
            assert issubclass(kind, BaseModel | Response), route.path
            if "/api/" in route.path and not route.path.endswith((".csv", ".gz")):
                assert issubclass(kind, BaseModel), route.path


def test_the_public_schema_lists_refusals_and_nothing_private(http):
    document = http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        assert "/ui" not in path
        expected = {"403"} if path == "/healthz" else {"401", "403"}
        expected |= {"404"} if "{run_id}" in path else set()
        for operation in operations.values():
            assert operation["responses"].keys() & {"401", "403", "404"} == expected, path
    schemas = document["components"]["schemas"]
    assert not {"RunFinding", "RunDetail", "Switch"} & schemas.keys()
    public = Finding(kind="hang", cause=None, severity="info", title="", advice="").as_json()
    assert (
        set(schemas["Finding"]["required"]) == schemas["Finding"]["properties"].keys() == {*public}
    )
    assert "may add values" in schemas["Finding"]["properties"]["cause"]["description"]
    assert all(f"<td>{status}<td>" in http.get("/docs").text for status in (401, 403, 404))


def test_files_are_revalidated_and_only_the_pages_own_are_served(http):
    for name, kind in [("main.js", "javascript"), ("styles/base.css", "css"), ("icon.svg", "svg")]:
        reply = http.get(f"/static/{name}")
        assert kind in reply.headers["Content-Type"]
        again = http.get(f"/static/{name}", headers={"If-None-Match": reply.headers["ETag"]})
        assert (again.status_code, again.headers["Cache-Control"]) == (304, "no-cache")
    for name in ("api.d.ts", "index.html", "lib", "none.js", "%2e%2e/node_modules/axe-core/axe.js"):
        assert http.get(f"/static/{name}").status_code == 404, name


def test_a_push_has_the_charts_no_private_field_and_null_for_nan(store, http):
    store.join()
    store.save("run", evidence={"loss": float("nan")})
    with http.websocket_connect("ws://localhost/api/ui/live/runs/run") as socket:
        page, second = socket.receive_json(), socket.receive_json()
    assert [chart["column"] for chart in page["charts"]] == [chart.column for chart in CHARTS]
    [served] = http.get("/api/v1/runs/run/findings").json()["findings"]
    assert served["evidence"] == {"loss": None}
    assert page["findings"] == [
        served | {"attempt": 0, "current": True, "closing": None, "cost": None}
    ]
    assert second.keys() == {"now"}


def test_a_page_hears_from_the_server_while_its_data_is_slow_to_load(store, http, monkeypatch):
    store.join()
    may_load, describe = threading.Event(), run_detail.describe_workers
    monkeypatch.setattr(push, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(run_detail, "describe_workers", lambda s: may_load.wait() and describe(s))
    with http.websocket_connect("ws://localhost/api/ui/live/runs/run") as socket:
        first = socket.receive_json()
        may_load.set()
        while not (page := socket.receive_json()):
            pass
    assert first == {}
    assert page["silent_after_s"] == 8
    assert page["run"]["id"] == "run"


def test_status_reads_the_list_of_a_server_of_another_version(store, http):
    store.join()
    store.save("run")
    listing = http.get("/api/ui/runs").json()
    listing["runs"][0]["lull_s"] = None
    [finding] = listing["runs"][0]["findings"]
    finding |= {"kind": "later", "cause": "later"}
    assert "evidence" not in finding
    assert RunList.model_validate(listing).runs[0].model_dump()["findings"] == [finding]


def test_a_long_past_is_not_decoded_and_the_verdict_stays(store, monkeypatch):
    store.join(at=1000)
    past = {"state": "resolved", "resolved_at": 998}
    named = store.save("run", kind="memory", **past)
    still_open = store.save("run", kind="straggler", severity="warning")
    hang = store.save("run", closed_as="stopped", **past)
    pauses = [store.save("run", kind="pause", severity="info", **past) for _ in range(300)]
    store.write(runs.set_verdict, store.run(), "stopped", None)
    decoded, decode = [], findings._finding
    monkeypatch.setattr(findings, "_finding", lambda row: decoded.append(row.id) or decode(row))

    row = run_list._row(store.database, "run")
    assert row.verdict.finding_id == hang
    assert [finding.id for finding in row.findings] == [hang, still_open]
    assert len(decoded) == 2
    page = run_detail._detail(store.database, ANYONE, "run", None, named)
    newest = pauses[: 1 - run_detail.MAX_FINDINGS : -1]
    assert [finding.id for finding in page.findings] == [hang, still_open, *newest, named]
    assert len(decoded) == 2 + run_detail.MAX_FINDINGS + 3


@pytest.mark.parametrize(("age_s", "readings"), [(2, {"power_w": 80}), (60, {})])
def test_the_fleet_shows_users_and_only_current_readings(store, age_s, readings):
    at = clock.now() - age_s
    table = wire.Table("gpu", "GPU-a", [0, 1], {"power_w": [10, 80.2]})
    gpus, facts = [wire.Gpu("GPU-a", 0), wire.Gpu("GPU-b", 1)], wire.Facts(gpu_uuids=["GPU-a"])
    store.send(store.join(at=at), table, at=at, gpus=gpus, facts=facts)
    Surveyor(store.database, store.writer).survey_some()
    used, idle = fleet._fleet(store.database, None).gpus
    assert ([user.id for user in used.users], used.readings) == (["run"], readings)
    assert (idle.users, idle.readings) == ([], {})
