import csv
import functools
import re

import pytest
from playwright.sync_api import expect

from support.basics import wait_for
from support.fleets import PlayedRun
from support.proxy import PrefixProxy

pytestmark = pytest.mark.xdist_group("dashboard")


def lines_of(page, chart):
    """By name, once the chart is drawn. A shade has no name, and comes before its line."""
    page.locator(f"#{chart}").evaluate("plot => plot.scrollIntoView({block: 'center'})")
    page.wait_for_selector(f"#{chart} .trace")
    traces = page.evaluate(f"document.querySelector('#{chart}').data")
    return {trace.get("name", "shade"): trace for trace in traces}


def range_of(page, chart):
    return page.evaluate(f"document.querySelector('#{chart}')._fullLayout?.xaxis.range")


def after_pushes(page, count):
    for _ in range(count):
        facts = page.locator(".page-head p")
        expect(facts).not_to_have_text(facts.inner_text())


def without_plotly(page):
    page.route("**/plotly.min.js", lambda route: None)  # never answered


def test_runs_lists_trouble_first_and_keeps_its_filters_in_the_url(site, page):
    page.goto(site.server.url)
    expect(page.locator("tbody .badge")).to_have_text(["Hung", "Hung", "Running", "Finished"])
    expect(page).to_have_title(re.compile("⚠ 2 in trouble"))
    large = page.locator("tbody tr", has_text="large")
    expect(large).to_contain_text("lm · ana")
    expect(large.locator("[data-label='Steps/s']")).to_have_text("0")
    expect(large.locator(".sparkline")).to_be_visible()
    page.get_by_label("Search runs").fill("ANA")
    page.get_by_label("State").select_option("trouble")
    page.wait_for_url("**search=ANA**")
    page.reload()
    expect(page.locator(".run-name")).to_have_text(["large"])
    expect(page.locator("#failed-alerts")).to_contain_text("404")


def test_the_verdict_and_its_evidence_need_no_plotly(site, page):
    without_plotly(page)
    page.goto(site.hung.url, wait_until="commit")
    verdict = page.locator("#verdict")
    expect(verdict.locator(".chip")).to_have_text("rank 37 · node-04 · GPU 5")
    expect(verdict.locator(".source")).to_contain_text("hooks.py:41")
    expect(verdict.locator(".party.circling")).to_have_text(
        [re.compile("^Ranks 0-36, 38-63.*train.py:88"), re.compile("^Rank 37Suspect.*hooks.py:41")]
    )
    expect(verdict.locator(".waits li")).to_have_text(
        [
            "Ranks 0-36, 38-63 wait in all_reduce for rank 37",
            "Rank 37 waits in barrier for ranks 0-36, 38-63",
        ]
    )
    expect(page.locator("#layout")).to_have_count(0)
    sides = verdict.get_by_role("group", name="What each side called")
    expect(sides.locator("tr", has_text="Ranks 0-36, 38-63")).to_contain_text("all_reduce")
    expect(sides.locator("mark")).to_contain_text("barrier")
    expect(page.locator(".tile").first).to_contain_text("Rank 37Suspect")
    expect(page.locator(".map .cell.waiting")).to_have_count(63)
    expect(page).to_have_title(re.compile("⚠ Hung"))


def test_a_finding_is_worked_through_by_keyboard(site, page):
    without_plotly(page)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(site.hang_url, wait_until="commit")
    expect(page.locator(".stack .who strong")).to_have_text(["Rank 37", "Ranks 0-36, 38-63"])
    expect(page.locator(".frame.here")).to_contain_text("with statistics_lock:")
    expect(page.locator(".folded .frame").first).to_be_hidden()
    page.get_by_role("button", name="Acknowledge").press("Enter")
    expect(page.get_by_role("button", name="Unacknowledge")).to_be_focused()
    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".kicker .tag")).to_have_text(["Acknowledged", "Muted"])
    expect(page.locator("#toast")).to_have_text("Copied")
    markdown = page.evaluate("navigator.clipboard.readText()")
    assert "/srv/lm/hooks.py:41" in markdown
    assert site.hang_url in markdown
    [hang] = [f for f in site.server.alarms("large") if f["kind"] == "hang"]
    assert hang["muted"]
    assert hang["acknowledged_at"]
    page.get_by_role("link", name="Open the run").click()
    page.get_by_role("button", name="Mute run").click()
    expect(page.get_by_role("button", name="Unmute run")).to_be_visible()


def test_spikes_and_gaps_survive_and_a_drag_fetches_finer_data(site, page):
    page.goto(site.single.url)
    coarse = lines_of(page, "step-time")
    assert max(filter(None, coarse["shade"]["y"])) > 4000
    assert max(filter(None, coarse["rank 0"]["y"])) < 4000
    assert coarse["rank 0"]["y"].count(None) == 2  # each stretch ends in one
    page.locator("#step-time").scroll_into_view_if_needed()
    box = page.locator("#step-time .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.73 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.77 * box["width"], box["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_url("**since=**")
    wait_for(lambda: max(filter(None, lines_of(page, "step-time")["rank 0"]["y"])) > 4000)
    zoomed = range_of(page, "step-time")
    page.locator("#gpu-memory").scroll_into_view_if_needed()
    wait_for(lambda: range_of(page, "gpu-memory") == zoomed)


def test_a_live_page_keeps_its_zoom_and_its_size(site, page):
    page.goto(site.live.url)
    colours = {name: line["line"]["color"] for name, line in lines_of(page, "step-time").items()}
    assert len({colours[f"rank {rank}"] for rank in range(4)}) == 4
    assert lines_of(page, "gpu-power")["GPU 2"]["line"]["color"] == colours["rank 2"]
    expect(page.locator(".chart:has(#gpu-power)")).to_contain_text("Simulated")
    page.get_by_label("Zoom in").click()
    page.reload()
    lines_of(page, "step-time")
    expect(page.get_by_text("Loading…")).to_have_count(0)
    zoomed, size = range_of(page, "step-time"), page.locator("*").count()
    after_pushes(page, 3)
    assert range_of(page, "step-time") == zoomed
    assert page.locator("*").count() <= size


def test_many_workers_become_a_band_with_the_outlier_over_it(site, page):
    page.goto(site.hung.url)
    assert set(lines_of(page, "wait-time")) == {
        "shade",
        "median and range of 64",
        "rank 37 (suspect)",
    }
    assert "node-04 GPU 5 (suspect)" in lines_of(page, "gpu-utilization")
    expect(page.locator(".chart:has(#lateness)")).to_contain_text("Furthest behind: rank 37")
    expect(page.locator("#wait-time .annotation").first).to_contain_text("hang")


def test_users_words_stay_text(site, page):
    requests, words = [], site.marked_up.name
    page.on("request", lambda request: requests.append(request.url))
    reply = page.goto(site.marked_up_hang_url)
    assert "default-src 'self'" in reply.headers["content-security-policy"]
    expect(page.locator("h1")).to_have_text(words)
    expect(page.locator(".frame.here")).to_contain_text(words)
    page.locator("#gpu-memory").scroll_into_view_if_needed()
    page.locator("#gpu-memory .nsewdrag").hover(force=True, position={"x": 30, "y": 50})
    expect(page.locator("#gpu-memory .hoverlayer")).to_contain_text(words)
    with page.expect_download() as download:
        page.get_by_label("CSV of GPU memory").click()
    lanes = {row["lane"] for row in csv.DictReader(download.value.path().read_text().splitlines())}
    assert f"'{words}-00 GPU 1 (suspect)" in lanes
    for path in (None, "/", "/gpus", f"/compare?a={site.marked_up.id}&b={site.live.id}"):
        if path:
            page.goto(site.server.url + path)
        expect(page.locator("main")).to_contain_text(words)
        expect(page.locator("main img, main a[href=x], main svg a")).to_have_count(0)
    assert all(url.startswith((site.server.url, "data:", "blob:")) for url in requests)


def test_gpus_shows_users_and_the_card_that_fails_across_runs(site, page, cleanup, request):
    page.goto(f"{site.server.url}/gpus?search=node-04")
    card = page.locator("tbody tr", has_text="GPU 5")
    expect(card).to_contain_text("large")
    expect(card.locator("[data-label=Utilization]")).to_have_text("0%")
    expect(card).to_contain_text("in 1 run")
    page.get_by_label("Search GPUs").fill("worn")
    for runs in ("in 1 run", "in 2 runs"):
        expect(page).not_to_have_title(re.compile("to check"))
        slowed = cleanup(PlayedRun(site.server, "slowed", 3, slow=2, host="worn"))
        expect(page.locator("tbody tr", has_text="GPU 2")).to_contain_text(runs)
        request.addfinalizer(
            functools.partial(site.server.http.delete, f"/api/v1/runs/{slowed.id}")
        )
        slowed.close()
    expect(page).to_have_title(re.compile("1 to check"))


def test_compare_says_how_much_faster_and_where_the_time_went(site, page):
    page.goto(f"{site.server.url}/compare?a={site.single.id}")
    page.get_by_label("Run B").select_option(site.live.id)
    # Four times the samples, in steps that are 23 ms of waiting longer than 464 ms.
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"B is 3\.8\d? times as fast as A"))
    expect(page.locator("#verdict")).to_contain_text("The largest change is in wait: +23")
    assert f"b={site.live.id}" in page.url
    expect(page.locator("#verdict")).to_contain_text("of attempt 0")
    expect(page.locator("#losses .scatterlayer .trace")).to_have_count(2)
    expect(page.locator("#differences tr", has_text="GPUs")).to_contain_text("4 x simulated NVIDIA")
    page.get_by_label("Search for A").fill("ana lm")
    expect(page.get_by_label("Run A").locator("option")).to_have_text(
        [re.compile(f"^{start}") for start in ("Choose among 1 run", "single", "large")]
    )


def test_runs_are_edited_and_deleted_from_the_page(site, page, axe):
    runs = [PlayedRun(site.server, f"untidy {n}", 1, 8).end(exit_code=0) for n in range(3)]
    words, dialog = site.marked_up.name, page.get_by_role("dialog")
    page.goto(runs[0].url)
    page.get_by_role("button", name="Edit").click()
    for label in ("Name", "Tags", "Note"):
        dialog.get_by_label(label).fill(words)
    page.evaluate(axe)
    assert not page.evaluate("axe.run('dialog', {resultTypes: ['violations']})")["violations"]
    dialog.get_by_role("button", name="Save").click()
    for part in ("h1", ".tag.given", ".run-note"):
        expect(page.locator(part)).to_have_text(words)
    for choice in ("Cancel", "Delete"):
        assert site.server.get("/api/ui/runs", search=runs[0].id)["matches"] == 1
        page.locator("main").get_by_role("button", name="Delete").click()
        expect(dialog).to_contain_text(words)
        dialog.get_by_role("button", name=choice).click()
    page.get_by_label("Search runs").fill("untidy")
    expect(page.locator("tbody tr")).to_have_count(2)
    for run in runs[1:]:
        page.get_by_label(f"Select {run.name}").check()
    page.get_by_role("button", name="Delete 2 runs").click()
    dialog.get_by_role("button", name="Delete").click()
    expect(page.locator("main")).to_contain_text("No run matches")
    assert not site.server.get("/api/ui/runs", search=runs[0].id)["matches"]


def test_under_a_prefix_a_lost_connection_is_shown_and_recovers(site, browser, cleanup):
    # Not the `page` fixture: a browser reports each failed connection on its console.
    proxy, page = cleanup(PrefixProxy(site.server)), cleanup(browser.new_page())
    page.goto(f"{proxy.url}/?search=large")
    page.locator(".finding-link a").click()
    page.get_by_role("link", name="GPUs").click()
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name="live").click()
    lines_of(page, "step-time")
    proxy.cut()
    expect(page.locator("#connection")).to_contain_text("Connection lost")
    expect(page).to_have_title(re.compile("Offline"))
    proxy.is_cut = False
    expect(page.locator("#connection")).to_be_empty()
    after_pushes(page, 1)
    assert not proxy.strays


def test_every_view_is_accessible_in_both_themes_and_fits_a_phone(site, page, axe):
    root = site.server.url
    views = {
        root: ".sparkline",
        site.live.url: ".stroke.limit",
        site.hang_url: ".ramp",
        f"{root}/gpus?search=node-04": ".history",
        f"{root}/hours": "td .track",
        f"{root}/compare?a={site.single.id}&b={site.live.id}": ".bars",
    }
    for url, last_to_appear in views.items():
        page.goto(url)
        page.wait_for_selector(last_to_appear)
        page.evaluate(axe)
        for theme, width in (("light", 1280), ("dark", 360)):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size({"width": width, "height": 800})
            expect(page.locator("html")).to_have_attribute("data-theme", theme)
            found = page.evaluate("axe.run({exclude: '.plot *'}, {resultTypes: ['violations']})")
            faults = [(v["id"], v["nodes"][0]["html"]) for v in found["violations"]]
            assert not faults, (url, theme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, url


def test_empty_views_say_what_to_do(new_server, page):
    server = new_server()
    page.goto(server.url)
    expect(page.locator(".command code").first).to_contain_text(
        f"stallwatch run --server {server.url} --"
    )
    page.goto(f"{server.url}/gpus")
    expect(page.locator("main")).to_contain_text("No GPUs yet")
    page.goto(f"{server.url}/runs/soon?since=x&attempt=-3")
    expect(page.locator("main")).to_contain_text("No run with this id")
