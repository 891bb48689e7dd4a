"""Links, Back, printing, saving and failed requests, on the pages of runs."""

import contextlib
import csv
import math
import re
import time
import uuid
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from support.agents import agent, hello, run_detail
from support.basics import wait_for

pytestmark = pytest.mark.xdist_group("dashboard")

FILLERS = {f"layer_{n:02}": float(n) for n in range(14)}


class Attempt:
    """Ranks that began ``age_s`` ago and took a step a second. A value may be a function."""

    def __init__(self, server, logged, run_id=None, *, steps=60, age_s=300, ranks=2):
        self.server, self.logged, self.age_s = server, logged, age_s
        self.id = run_id or uuid.uuid4().hex[:12]
        self.url = f"{server.url}/runs/{self.id}"
        self._stack, self._began = contextlib.ExitStack(), time.monotonic()
        self._agents, self._seq, self.steps = [], 0, 0
        for rank in range(ranks):
            greeting = hello(self.id, rank, ranks, host=f"host-{rank % 2}")
            greeting.at_s = age_s
            self._agents.append(self._stack.enter_context(agent(server, greeting)))
        self.train(steps)

    @property
    def _now_s(self):
        return self.age_s + time.monotonic() - self._began

    def train(self, count):
        steps = list(range(self.steps + 1, self.steps + count + 1))
        self.steps, self._seq = steps[-1], self._seq + 1
        times = [float(step) if self.steps < self.age_s else step / 100 for step in steps]
        for rank, sender in enumerate(self._agents):
            values = {
                name: [value(rank, step) if callable(value) else value for step in steps]
                for name, value in self.logged.items()
            }
            tables = [
                wire.Table("steps", str(rank), times, {"step_ms": [1000.0] * count}, steps),
                wire.Table("logged", str(rank), times, values, steps),
            ]
            output = [wire.OutputLine(times[-1], f"{[*self.logged][-1]} at step {self.steps}")]
            status = wire.Status(self.steps, "forward")
            sender.ask(wire.Batch(self._now_s, self._seq, tables, status=status, output=output))

    def end(self):
        for sender in self._agents:
            sender.ask(wire.Batch(self._now_s, ending=wire.Ending(exit_code=0)))
        self.close()
        return self

    def close(self):
        self._stack.close()


@pytest.fixture(scope="module")
def restarted(server):
    first = Attempt(server, {"loss": 1.0, "accuracy": 10.0, "kl": 20.0}).end()
    return Attempt(
        server, {"loss": 2.0, "reward": 30.0, "accuracy": 40.0}, first.id, age_s=100
    ).end()


@pytest.fixture(scope="module")
def long_page(server):
    return Attempt(server, {"loss": 1.0, **FILLERS}).end()


@pytest.fixture
def tab(browser, cleanup):
    """Unlike ``page``, it may report failed requests on its console."""
    errors, tab = [], cleanup(browser.new_page())
    tab.on("pageerror", lambda error: errors.append(str(error)))
    yield tab
    assert not errors


def plot_of(page, title):
    return page.get_by_role("img", name=f"Chart: {title}", exact=True)


def points_of(page, title):
    """Of the last line, without scrolling to it. None while it is not shown as current."""
    script = """plots => plots[0]?.data && !plots[0].closest('.blank, .stale')
        ? plots[0].data.at(-1).y.filter(y => y !== null) : null"""
    return page.locator(f".plot[aria-label='Chart: {title}']").evaluate_all(script)


def until_shown(page, title, value=None, count=None):
    def is_shown():
        points = points_of(page, title)
        is_right = points and (value is None or set(points) == {value})
        return is_right and (count is None or len(points) in count)

    wait_for(is_shown, explain=lambda: f"{title}: {points_of(page, title)} at {page.url}")


def parameters(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def spot(page, title, share):
    plot_of(page, title).evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = plot_of(page, title).locator(".nsewdrag").bounding_box()
    return box["x"] + share * box["width"], box["y"] + 60


def drag(page, title, start, end):
    for share, press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(*spot(page, title, share), steps=3)
        press()
    wait_for(lambda: "since" in parameters(page))


def saved(page, title):
    with page.expect_download() as download:
        page.get_by_label(f"CSV of {title}", exact=True).click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    return download.value.suggested_filename, list(rows)


def test_a_shared_zoom_shows_the_same_after_a_restart(server, page, cleanup):
    first = cleanup(Attempt(server, {"loss": 1.0}))
    page.goto(first.url)
    until_shown(page, "loss", 1, [60])
    drag(page, "loss", 0.05, 0.1)
    until_shown(page, "loss", 1, range(10, 22))
    link, points = page.url, points_of(page, "loss")
    Attempt(server, {"loss": 2.0}, first.end().id, age_s=100).end()
    expect(page.get_by_label("Attempt", exact=True)).to_have_value("0")
    assert points_of(page, "loss") == points
    for address in (link, re.sub(r"attempt=0&?", "", link)):
        page.goto(address)
        until_shown(page, "loss", 1, [len(points)])
        assert parameters(page)["attempt"] == "0"
    page.mouse.dblclick(*spot(page, "loss", 0.5))
    until_shown(page, "loss", 1, [60])


def test_back_and_a_double_click_undo_a_zoom_and_forward_redoes_it(restarted, page):
    page.goto(f"{restarted.url}?last=3600")
    until_shown(page, "loss", 2, [60])
    drag(page, "loss", 0.1, 0.3)
    zoomed = range(15, 30)
    until_shown(page, "loss", 2, zoomed)
    page.go_back()
    until_shown(page, "loss", 2, [60])
    page.go_forward()
    until_shown(page, "loss", 2, zoomed)
    page.mouse.dblclick(*spot(page, "loss", 0.5))
    until_shown(page, "loss", 2, [60])
    assert parameters(page) == {"last": "3600"}

    # A zoom into nothing has no picture to click on.
    drag(page, "loss", 0.8, 0.9)
    expect(page.locator(".training .notice-empty")).to_have_text("No values in this period.")
    page.locator(".training .canvas").dblclick()
    until_shown(page, "loss", 2, [60])


def test_charts_and_output_follow_the_attempt_through_the_history(restarted, page):
    def shows(attempt, loss, others):
        expect(page.get_by_label("Attempt", exact=True)).to_have_value(attempt)
        expect(page.locator(".panels.logged h3")).to_have_text([*others])
        for name, value in {"loss": loss, **others}.items():
            until_shown(page, name, value)
        expect(page.locator(".output-text")).to_have_text([f"{[*others][-1]} at step 60"])

    page.goto(f"{restarted.url}?attempt=7")
    expect(page.locator("#toast")).to_contain_text("no attempt 7")
    shows("", 2, {"reward": 30, "accuracy": 40})
    page.get_by_label("Attempt", exact=True).select_option("0")
    shows("0", 1, {"accuracy": 10, "kl": 20})
    expect(page.locator("main a", has_text="Compare")).to_have_attribute(
        "href", re.compile("attempt_a=0")
    )
    page.go_back()
    shows("", 2, {"reward": 30, "accuracy": 40})


def test_a_restart_under_an_open_page_draws_no_value_under_another_name(server, page, cleanup):
    first = cleanup(Attempt(server, {"accuracy": 10.0, "kl": 20.0}))
    page.goto(first.url)
    until_shown(page, "kl", 20)
    cleanup(Attempt(server, {"reward": 30.0, "accuracy": 40.0}, first.end().id, age_s=100))
    expect(page.locator(".panels.logged h3")).to_have_text(["reward", "accuracy"])
    assert set(points_of(page, "accuracy") or [40]) == {40}
    until_shown(page, "reward", 30)
    until_shown(page, "accuracy", 40)


def test_the_address_holds_every_choice(long_page, page):
    page.goto(long_page.url)
    page.get_by_role("button", name="Step", exact=True).click()
    page.get_by_label("Order of the heatmap").select_option("host")
    page.get_by_label("Search logged values").fill("layer")
    page.get_by_role("button", name="Show more").click()
    page.get_by_label("Rank whose output").fill("1")
    page.get_by_label("Search the output").fill("step 60")
    wait_for(lambda: "output_search" in parameters(page))
    page.get_by_text("Setup").click()
    wait_for(lambda: "setup" in parameters(page))
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".chart.by-step:has(#step-time)")).to_be_visible()
    expect(page.get_by_label("Order of the heatmap")).to_have_value("host")
    expect(page.locator(".panels.logged h3")).to_have_count(len(FILLERS))
    expect(page.locator(".output-ranks")).to_have_text(["rank 1"])
    expect(page.locator(".setup dl")).to_be_visible()

    page.get_by_title("Show the lines around this one").click()
    expect(page.locator(".output-mark")).to_be_visible()
    assert parameters(page)["attempt"] == "0"
    page.go_back()
    expect(page.get_by_label("Search the output")).to_have_value("step 60")
    expect(page.locator(".output-mark")).to_have_count(0)
    page.get_by_label("Order of the heatmap").select_option("rank")
    page.go_back()
    expect(page.get_by_label("Order of the heatmap")).to_have_value("host")


def test_back_undoes_choices_on_the_compare_and_hours_pages(server, restarted, long_page, page):
    page.goto(f"{server.url}/compare?a={restarted.id}&b={long_page.id}")
    basis = page.locator(".bases dd").first
    expect(basis).to_contain_text("attempt 1")
    page.get_by_label("Search for B").fill(long_page.id)
    wait_for(lambda: parameters(page).get("search_b") == long_page.id)
    page.get_by_label("Attempt of A").select_option("0")
    expect(basis).to_contain_text("attempt 0")
    expect(basis.locator("a")).to_have_attribute("href", re.compile("attempt=0$"))
    page.go_back()
    expect(basis).to_contain_text("attempt 1")
    expect(page.get_by_label("Attempt of A")).to_have_value("1")

    page.goto(f"{server.url}/hours")
    page.get_by_label("Period").select_option("")
    day = page.get_by_label("First day").input_value()
    page.get_by_label("First day").fill("2020-02-03")
    expect(page.locator(".page-head p")).to_contain_text("2020")
    page.go_back()
    expect(page.get_by_label("First day")).to_have_value(day)
    page.go_back()
    expect(page.get_by_label("Period")).to_have_value("7")


def test_back_and_reload_restore_the_scroll_position(server, restarted, long_page, page):
    page.set_viewport_size({"width": 1000, "height": 200})
    views = {
        restarted.url: ".output-line",
        server.url: ".run-name",
        f"{server.url}/compare?a={restarted.id}&b={long_page.id}": "#loss .stroke",
    }
    for url, last_to_appear in views.items():
        page.goto(url)
        page.wait_for_selector(last_to_appear)
        if url == restarted.url:
            expect(page.get_by_text("Loading…")).to_have_count(0)
        top = page.evaluate("scrollTo(0, document.body.scrollHeight * 0.7 - 120), scrollY")
        assert top > 50
        page.goto(f"{server.url}/explain")
        for come_back in (page.go_back, page.reload):
            come_back()
            page.wait_for_selector(last_to_appear)
            wait_for(lambda top=top: abs(page.evaluate("scrollY") - top) < 2)


def test_charts_out_of_sight_follow_a_zoom_and_a_live_run(server, page, cleanup):
    run = cleanup(Attempt(server, {"loss": 1.0, "kl": 11.0}))
    page.set_viewport_size({"width": 1000, "height": 400})
    page.goto(run.url)
    until_shown(page, "kl", 11, [60])
    run.train(10)
    until_shown(page, "kl", 11, [70])
    run.train(10)
    run.end()
    until_shown(page, "kl", 11, [80])
    expect(page.locator(".output-text").last).to_contain_text("at step 80")
    drag(page, "loss", 0.05, 0.1)
    until_shown(page, "kl", 11, range(10, 22))
    expect(plot_of(page, "kl")).not_to_be_in_viewport()


def test_a_printed_page_is_current_light_and_as_wide_as_the_paper(server, page, cleanup):
    run = cleanup(Attempt(server, {"loss": 1.0, "kl": 11.0}))
    page.emulate_media(color_scheme="dark")
    # Ahead of the page's own listeners, which draw for the screen again.
    page.add_init_script("""addEventListener('afterprint', () => {
        window.printed = [...document.querySelectorAll('.plot:not(#lateness)')].map(plot => [
            plot.data?.at(-1).y.filter(y => y !== null).length, plot.layout?.width,
            document.documentElement.dataset.theme])
    })""")
    page.goto(run.url)
    until_shown(page, "loss", 1, [60])
    run.train(10)
    page.pdf()
    assert page.evaluate("printed") == [[70, 660, "light"]] * 3
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    wait_for(lambda: plot_of(page, "loss").evaluate("plot => plot.layout.width") > 1000)


def test_failed_reads_are_shown_and_tried_again_on_an_ended_run(restarted, tab):
    broken = re.compile(r"column=loss|/output\?|/hours$|plotly")
    tab.route(broken, lambda route: route.fulfill(status=503))
    tab.goto(restarted.url)
    expect(tab.locator("#retrying")).to_contain_text("Trying again")
    expect(tab.locator(".training .notice-empty")).to_have_text("Error 503. Trying again…")
    expect(tab.locator("#output")).to_contain_text("did not load")
    tab.unroute(broken)
    tab.route("**/*column=loss*", lambda route: route.abort())
    until_shown(tab, "reward", 30)  # one chart's failure holds up no other
    expect(tab.locator(".training .notice-empty")).to_contain_text("did not answer")
    tab.unroute_all()
    until_shown(tab, "loss", 2)
    expect(tab.locator(".output-text")).to_have_text(["accuracy at step 60"])
    expect(tab.locator("#hours")).to_contain_text("Where the hours went")
    expect(tab.locator("#retrying")).to_be_empty()


def test_refusals_and_actions_are_not_repeated(server, restarted, long_page, tab):
    asked = []

    def answer(route, status):
        asked.append(status)
        route.fulfill(status=status, json={"detail": f"status {status}"})

    tab.route("**/*column=loss*", lambda route: answer(route, 403))
    tab.route("**/output?*", lambda route: answer(route, 422))
    tab.route("**/mute", lambda route: answer(route, 500))
    tab.route("**/traces", lambda route: answer(route, 503))  # a clock for the others
    tab.goto(restarted.url)
    tab.get_by_role("button", name="Mute run").click()
    expect(tab.locator("#toast")).to_contain_text("status 500")
    expect(tab.locator(".training .notice-empty")).to_contain_text("Status 403")
    expect(tab.locator("#output")).to_contain_text("status 422")
    asked.clear()
    wait_for(lambda: tab.title() and 503 in asked)
    wait_for(lambda: tab.title() and asked.count(503) > 1)
    assert set(asked) == {503}

    tab.route("**/api/ui/compare?*", lambda route: route.abort(), times=2)
    tab.goto(f"{server.url}/compare?a={restarted.id}&b={long_page.id}")
    expect(tab.locator(".empty")).to_contain_text("did not answer. Trying again")
    expect(tab.locator("#losses .scatterlayer .trace")).to_have_count(2)


def test_a_charts_csv_agrees_with_the_runs_export(server, page):
    odd = {(0, 5): math.inf, (1, 6): -math.inf, (1, 7): math.nan, (1, 8): math.nan, (0, 9): None}
    name = '=cmd|"é"/loss'
    logged = {name: lambda rank, step: odd.get((rank, step), 0.5)}
    run = Attempt(server, logged, steps=2000).end()
    page.goto(run.url)
    until_shown(page, name)
    filename, rows = saved(page, name)
    assert filename == f"{run.id}-cmd-é-loss.csv"
    mean = f"'{name} mean"
    assert (rows[0]["step"], rows[-1]["last_step"]) == ("1", "2000")
    broken = {(row["lane"], row["step"], row[mean]) for row in rows if row[mean] != "0.5"}
    exported = csv.DictReader(
        server.http.get(f"/api/v1/runs/{run.id}/logged.csv").text.splitlines()
    )
    expected = {
        (f"rank {r['rank']}", r["step"], r["value"]) for r in exported if r["value"] != "0.5"
    }
    assert broken == expected
    assert sorted(value for *_, value in broken) == ["-Inf", "Inf", "NaN", "NaN"]

    filename, rows = saved(page, "Who is late")
    assert (filename, rows[0]["step"]) == (f"{run.id}-who-is-late.csv", "1")
    start = run_detail(server, run.id)["attempt"]["started_at"]
    page.goto(f"{run.url}?since={start}&until={start + 1}")
    until_shown(page, name)
    steps = [int(row["step"]) for row in saved(page, name)[1] if row["lane"] == "rank 0"]
    assert steps[:10] == [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]


def test_focus_and_selected_text_survive_the_end_of_a_run(server, page, cleanup):
    run = cleanup(Attempt(server, {"loss": 1.0}))
    page.goto(run.url)
    mute = page.get_by_role("button", name="Mute run")
    mute.focus()
    page.locator(".page-head p").first.evaluate(
        "line => getSelection().setBaseAndExtent(line.firstChild, 0, line.firstChild, 7)"
    )
    run.train(10)
    expect(page.locator(".page-head")).to_contain_text("70 steps")
    run.end()
    expect(page.get_by_role("button", name="Show stacks now")).to_have_count(0)
    expect(mute).to_be_focused()
    Attempt(server, {"loss": 2.0}, run.id, age_s=100).end()
    expect(page.get_by_label("Attempt", exact=True)).to_be_visible()
    expect(mute).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "default"
