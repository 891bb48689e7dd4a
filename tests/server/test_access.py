import contextlib
import json
import re

import pytest
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed, InvalidStatus

from stallwatch._core import wire
from stallwatch_server.access import throttle
from stallwatch_server.settings import Settings
from stallwatch_server.store.records import findings
from stallwatch_server.store.team import tokens
from support.agents import agent, connect, hello, step_table
from support.basics import wait_for
from support.routes import all_routes
from support.server import Server
from support.storage import Store

OPEN = {("GET", "/healthz"), ("GET", "/sign-in"), ("POST", "/sign-in")}
OPEN |= {("GET", "/sign-out"), ("POST", "/sign-out")}
INGEST = ("WEBSOCKET", wire.INGEST_PATH)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Team(Server):
    """A server with sign-in, and a run with a finding in each of two projects."""

    def __init__(self, home):
        super().__init__(home, "--auth")
        self.store = Store(f"sqlite:///{home}/stallwatch.db")
        [self.admin] = re.findall(r"sw_\S+", self.log)
        self.finding_of = {}
        for project in ("ours", "theirs"):
            key = self.store.join(f"{project}-run", project=project, host=f"{project}-host")
            self.store.send(key, step_table(0, [1]), gpus=[wire.Gpu(f"GPU-{project}", 0)])
            self.finding_of[project] = self.store.save(f"{project}-run", title=f"{project} title")
        self.routes = all_routes(self.store.database)

    def socket(self, path, headers):
        address = self.url.replace("http", "ws") + path
        return connect(address, additional_headers=headers)

    def ask(self, method, template, headers, project="ours"):
        """The status, and the text of the reply or of a websocket's first message."""
        ids = {"run_id": f"{project}-run", "finding_id": self.finding_of[project]}
        path = re.sub(r"{(\w+)[^}]*}", lambda name: ids.get(name[1], "steps"), template)
        if method != "WEBSOCKET":
            body = {"on": True} if method == "POST" else None
            reply = self.http.request(method, path, headers=headers, json=body)
            return reply.status_code, reply.text
        try:
            with self.socket(path, headers) as socket:
                return 101, "" if path == wire.INGEST_PATH else socket.recv(30)
        except InvalidStatus as refusal:
            return refusal.response.status_code, ""

    def sign_in(self, token, address="192.0.2.1", **form):
        """uvicorn trusts a proxy on loopback, so each test can count as a client of its own."""
        headers = {"Origin": self.url, "X-Forwarded-For": address}
        reply = self.http.post("/sign-in", data={"token": token, **form}, headers=headers)
        self.http.cookies.clear()
        return reply

    def cookie(self, token):
        return {"Cookie": self.sign_in(token).headers["Set-Cookie"].partition(";")[0]}

    def close(self):
        self.store.close()
        super().close()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with contextlib.closing(Team(tmp_path_factory.mktemp("team"))) as running:
        yield running


def test_every_route_is_guarded(team):
    assert {*OPEN, INGEST, ("GET", "/metrics"), ("GET", "/openapi.json")} < set(team.routes)
    ingest, viewer = bearer(team.store.token("ingest")), bearer(team.store.token("viewer"))
    foreign = {**bearer(team.admin), "Origin": "http://elsewhere.example"}
    for route in {*team.routes, ("GET", "/no/such/page")} - OPEN:
        for stranger in ({}, bearer("sw_guess"), {"Cookie": f"stallwatch_session={team.admin}"}):
            assert team.ask(*route, {**stranger, "Origin": team.url})[0] == 401, route
        assert team.ask(*route, foreign)[0] == 403, route
        assert team.ask(*route, ingest)[0] == (101 if route == INGEST else 403), route
        only_reads = route[0] in ("GET", "HEAD", "WEBSOCKET") and route != INGEST
        allowed = only_reads or route[1] in ("/sign-out", "/api/ui/explain")
        allowed |= route[1].startswith("/api/ui/alerts/")  # they check each alert's owner
        assert (team.ask(*route, viewer)[0] not in (401, 403)) == allowed, route
    assert team.http.get("/healthz").status_code == team.http.get("/sign-in").status_code == 200
    assert team.http.get("/api/v1/runs", params={"token": team.admin}).status_code == 401


def test_no_route_shows_or_changes_another_project(team):
    bound = bearer(team.store.token("admin", "ours"))
    for method, path in team.routes:
        status, text = team.ask(method, path, bound, "theirs")
        assert "theirs" not in text, path
        if "_id}" in path and method != "WEBSOCKET" and not path.startswith("/runs/"):
            assert status == 404, path
    for pair in ("a=ours-run&b=theirs-run", "a=theirs-run&b=ours-run"):
        assert team.ask("GET", f"/api/ui/compare?{pair}", bound)[0] == 404
    assert team.ask("GET", "/api/ui/compare?a=ours-run&b=ours-run", bound)[0] == 200
    assert "ours title" in team.ask("GET", "/api/v1/runs/{run_id}/findings", bound)[1]
    assert "theirs" in team.ask("GET", "/api/v1/runs", bearer(team.admin))[1]
    figures = team.ask("GET", "/metrics", bearer(team.store.token("viewer", "empty")))[1]
    assert set(re.findall(r"stallwatch_(?:runs|gpus|open_findings){.*} (.*)", figures)) == {"0.0"}
    theirs = team.store.run("theirs-run")
    assert not theirs.muted
    assert not team.store.read(findings.findings_of, theirs.key)[0].muted


def test_a_token_sees_only_the_hours_of_its_projects(team):
    for project in ("ours", "theirs"):
        team.store.send(team.store.join(f"{project}-spent", project=project), at=60)

    def ids(headers, **query):
        reply = team.http.get("/api/v1/hours", params={"since": 0, **query}, headers=headers)
        return {run["id"] for run in reply.json()["runs"] if run["id"].endswith("-spent")}

    wait_for(lambda: ids(bearer(team.admin)) == {"ours-spent", "theirs-spent"})
    bound = bearer(team.store.token("viewer", "ours"))
    assert ids(bound) == ids(bound, project="ours") == {"ours-spent"}
    assert ids(bound, project="theirs") == set()


def test_a_page_that_waits_for_a_run_does_not_get_another_projects(team):
    with team.socket("/api/ui/live/runs/late", bearer(team.store.token("viewer", "ours"))) as page:
        page.recv(30)
        team.store.join("late", project="theirs")
        assert [set(json.loads(page.recv(30))) for _ in range(3)] == [{"now"}] * 3


def test_an_ingest_token_cannot_write_into_another_projects_run(team):
    bound = {"additional_headers": bearer(team.store.token("ingest", "ours"))}
    victim = hello("victim", project="theirs")
    with agent(team, victim, additional_headers=bearer(team.admin)):
        pass
    for greeting, reason in [
        (hello("new"), "the token is for 'ours', not for the project 'default'"),
        (hello("victim", project="ours"), "belongs to another project"),
        (hello("new", project="ours", process_id=victim.process_id), "cannot change its project"),
    ]:
        with agent(team, greeting, **bound) as refused:
            assert reason in refused.welcome.reason
    for project in ("ours", "theirs"):
        greeting = hello("joiner", project="ours")
        merge = replace(greeting.identity, project=project, shared_run_id="victim")
        with agent(team, greeting, **bound) as joiner:
            assert "project" in joiner.ask(wire.Batch(1, 1, identity=merge)).reason


def test_a_token_is_made_listed_and_revoked_and_never_stored(team, command):
    def token(*words):
        code, out, _ = command("token", *words, "--db", team.store.url)
        assert code == 0
        return out

    secret = token("create", "--role", "admin", "--name", "ada", "--project", "ours").strip()
    listing = token("list")
    assert re.search(r"\n\d+ +ada +admin +ours ", listing)
    cookie = team.cookie(secret)
    with (
        agent(team, hello("cut", project="ours"), additional_headers=bearer(secret)) as rank,
        team.socket("/api/ui/live/runs", cookie) as page,
    ):
        page.recv(30)
        token("revoke", "ada")
        assert wire.decode_from_server(rank.connection.recv(30)).reason == "the token was revoked"
        with pytest.raises(ConnectionClosed, match="revoked"):
            list(page)
    assert [team.ask("GET", "/", given)[0] for given in (cookie, bearer(secret))] == [401, 401]
    assert "ada" not in token("list")
    assert "no token has that" in command("token", "revoke", "ada", "--db", team.store.url)[2]
    kept = listing.encode() + b"".join(f.read_bytes() for f in team.home.iterdir() if f.is_file())
    assert secret.encode() not in kept
    assert cookie["Cookie"].partition("=")[2].encode() not in kept
    assert kept.count(team.admin.encode()) == 1  # the first start's one showing


def test_the_first_admin_token_is_made_once_and_sessions_expire(store):
    token = store.read(tokens.find, store.write(tokens.create_first_admin, 0))
    session = store.write(tokens.open_session, token, 0, 10)
    assert [store.read(tokens.find_by_session, session, at) for at in (9, 10)] == [token, None]
    store.write(tokens.revoke, token.key, 1)
    assert store.write(tokens.create_first_admin, 2) is None


def test_a_cookie_writes_only_from_our_own_pages_and_ends_at_sign_out(team):
    attributes = team.sign_in(team.admin).headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=lax"} <= set(attributes.split("; "))
    cookie, stacks = team.cookie(team.admin), ("POST", "/api/ui/runs/{run_id}/stacks")
    for origin, status in [(team.url, 200), ("http://127.0.0.1:1", 403), ("null", 403)]:
        assert team.ask(*stacks, {**cookie, "Origin": origin})[0] == status
    assert team.ask(*stacks, cookie)[0] == 403
    assert team.ask("POST", "/sign-out", {**cookie, "Origin": team.url})[0] == 303
    assert team.ask("GET", "/", cookie)[0] == 401


def test_signing_in_leads_only_to_our_own_pages(team):
    for wanted, reached in [
        ("runs/a?tab=b", "./runs/a?tab=b"),
        ("//x.example", "./"),
        ("../x", "./"),
    ]:
        assert team.sign_in(team.admin, next=wanted).headers["Location"] == reached
    assert "<b>" not in team.sign_in("wrong", next='"><b>').text
    assert team.sign_in(team.store.token("ingest")).status_code == 403
    assert team.sign_in("x" * 5000).status_code == 413


def test_failed_sign_ins_are_limited_for_each_address(team):
    tries = [team.sign_in("wrong", "192.0.2.2").status_code for _ in range(throttle.MAX_FAILURES)]
    assert set(tries) == {401}
    refused = team.sign_in(team.admin, "192.0.2.2")
    assert refused.status_code == 429
    assert 0 < int(refused.headers["Retry-After"]) <= throttle.WINDOW_S
    assert team.sign_in(team.admin, "192.0.2.3").status_code == 303


def test_the_limit_on_sign_ins_passes():
    limit = throttle.Throttle()
    for second in range(throttle.MAX_FAILURES):
        limit.note_failure("address", second)
    assert [limit.wait_s("address", now) for now in (20, 60)] == [40, 0]


@pytest.mark.parametrize(
    ("role", "advice"),
    [
        (None, "needs a token"),
        ("unknown", "unknown or revoked"),
        ("viewer", "needs the role ingest"),
    ],
)
def test_a_refused_job_warns_once_and_runs_on(team, new_job, role, advice):
    token = team.store.token(role) if role == "viewer" else role and "sw_guess"
    job = new_job(team).write("import stallwatch; stallwatch.init(); print('trained')")
    job.start(STALLWATCH_TOKEN=token or "").process.wait()
    assert (job.process.returncode, job.stdout) == (0, "trained\n")
    assert job.stderr.count(advice) == job.stderr.count("STALLWATCH_TOKEN") == 1, job.stderr
    assert "sw_" not in job.stderr


@pytest.mark.parametrize(
    ("given", "needed"),
    [
        ({}, False),
        ({"host": "::1"}, False),
        ({"host": "localhost"}, False),
        ({"host": "0.0.0.0"}, True),
        ({"host": "node-1"}, True),
        ({"public_url": "https://example.com"}, True),
        ({"auth": True}, True),
    ],
)
def test_only_a_private_server_goes_without_sign_in(given, needed):
    assert Settings(**given).needs_sign_in == needed


def test_without_sign_in_other_sites_are_refused_and_files_are_private(server):
    for headers, status in [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # an SSH tunnel
        ({"Host": "[::1]:7878"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
    ]:
        assert server.http.get("/api/v1/runs", headers=headers).status_code == status, headers
    with (
        pytest.raises(InvalidStatus, match="403"),
        agent(server, origin="http://elsewhere.example"),
    ):
        pass
    assert "other users of this machine can read it" in server.log
    files = [file for file in server.home.iterdir() if file.name != "log"]
    assert files
    assert not [file for file in files if file.stat().st_mode & 0o077]


def test_the_list_of_tokens_keeps_names_whole_and_as_typed(command, tmp_path):
    name, database = "[red]a[/b] :smile: " + "long " * 30 + "end", f"sqlite:///{tmp_path}/t.db"
    command("token", "create", "--role", "viewer", "--name", name, "--db", database)
    heading, row = command("token", "list", "--db", database, COLUMNS="40")[1].splitlines()
    assert heading.split() == ["ID", "NAME", "ROLE", "PROJECTS", "CREATED"]
    assert re.fullmatch(rf"1   {re.escape(name)}  viewer  \(all\)     [-\d]+ [:\d]+", row)
