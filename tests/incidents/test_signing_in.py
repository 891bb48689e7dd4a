"""Sign-in never loses the page that someone asked for."""

import contextlib
import types

import pytest
from playwright.sync_api import expect

from stallwatch_server.store.schema import sessions
from support.fleets import PlayedRun
from support.nginx import Nginx
from support.storage import Store
from support.teams import TeamServer, sign_in, visit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["direct", "under a proxy's prefix"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with contextlib.ExitStack() as stack:

        def keep(thing):
            return stack.enter_context(contextlib.closing(thing))

        proxy = keep(Nginx(folder / "nginx")) if request.param != "direct" else None
        server = keep(
            TeamServer(folder / "server", *(["--public-url", proxy.url] if proxy else []))
        )
        if proxy:
            proxy.start(server)
        store = keep(Store(f"sqlite:///{server.home}/stallwatch.db"))
        yield types.SimpleNamespace(
            url=(proxy or server).url,
            token=server.admin,
            run=PlayedRun(server, "linked", 1, 20).end(exit_code=0),
            expire=lambda: store.write(lambda c: c.execute(sessions.update().values(expires_at=0))),
        )


def test_signing_in_from_a_deep_link_opens_that_page(site, browser):
    for path, heading in [
        (f"runs/{site.run.id}?attempt=0&x=a%20b%26c#verdict", "linked"),
        (f"runs/{site.run.id}/findings/gone#a/b", "linked"),
        ("?search=%C3%BC", "Runs"),
    ]:
        with visit(browser, f"{site.url}/{path}", "sw_mistyped") as tab:
            expect(tab.get_by_role("alert")).to_contain_text("unknown or was revoked")
            sign_in(tab, site.token)
            expect(tab.locator("h1")).to_have_text(heading)
            assert tab.url == f"{site.url}/{path}"


def test_a_session_that_runs_out_comes_back_to_the_open_page(site, browser):
    link = f"{site.url}/runs/{site.run.id}?attempt=0#verdict"
    with visit(browser, link, site.token) as tab:
        other = tab.context.new_page()
        other.goto(f"{site.url}/gpus")
        expect(tab.locator("h1")).to_have_text("linked")
        expect(other.locator("h1")).to_have_text("GPUs")
        site.expire()
        for each in (tab, other):
            expect(each.locator("h1")).to_have_text("Sign in to Stallwatch")
        sign_in(tab, site.token)
        assert tab.url == link
        other.reload()
        assert other.url == f"{site.url}/gpus"


def test_a_page_sets_out_for_sign_in_once_however_many_requests_are_refused(site, browser):
    refused_twice = """async () => {
        let count = 0;
        navigation.addEventListener("navigate", (event) => (count++, event.preventDefault()));
        const { getOnce } = await import("./static/lib/requests.js");
        await expire();
        for (const _ of [1, 2]) await getOnce("api/v1/runs").catch(() => {});
        return count;
    }"""
    with visit(browser, f"{site.url}/explain", site.token) as tab:
        tab.get_by_role("button", name="Sign out").wait_for()
        tab.expose_function("expire", lambda: site.expire().rowcount)
        assert tab.evaluate(refused_twice) == 1


@pytest.mark.parametrize("lost", ["session", "cookie"])
def test_signing_out_of_an_expired_session_leads_to_the_sign_in_page(site, browser, lost):
    with visit(browser, f"{site.url}/explain", site.token) as tab:
        leave = tab.get_by_role("button", name="Sign out")
        leave.wait_for()
        tab.route("**/api/**", lambda route: route.abort())  # or the page may notice first
        site.expire() if lost == "session" else tab.context.clear_cookies()
        leave.click()
        expect(tab.locator("h1")).to_have_text("Sign in to Stallwatch")
        assert tab.url == f"{site.url}/sign-in"
        tab.unroute("**/api/**")
        sign_in(tab, site.token)
        expect(tab.locator("h1")).to_have_text("Runs")


def test_signing_in_never_leaves_the_site(site, browser):
    with visit(browser, f"{site.url}/sign-in?next=//127.0.0.1:1/x", site.token) as tab:
        assert tab.url == f"{site.url}/"
        for wanted in ("http://127.0.0.1:1", "/%5C127.0.0.1:1", "runs/../../x", "sign-out"):
            tab.goto(f"{site.url}/sign-in?next={wanted}")
            assert tab.url == f"{site.url}/"
