"""The list of runs under a browser's habits: links, Back, focus, clicks and searching."""

import contextlib
import re
import uuid
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from support.agents import agent, hello
from support.server import Server


def add_run(server, name, project, exit_code=0, **reports):
    run_id = uuid.uuid4().hex[:12]
    with agent(server, hello(run_id, name=name, project=project)) as rank:
        rank.ask(wire.Batch(1, 1, ending=wire.Ending(exit_code=exit_code), **reports))
    return run_id


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A server with two pages of runs in the project `sweeps`."""
    with contextlib.closing(Server(tmp_path_factory.mktemp("listed"))) as server:
        for number in range(27):
            add_run(server, f"Étude {number}", "sweeps")
        yield server


def query_of(page):
    return urlsplit(page.url).query


def test_back_and_forward_go_through_searches_filters_and_pages(listed, page):
    page.goto(listed.url)
    search, state = page.get_by_label("Search runs"), page.get_by_label("State")
    status, steps = page.locator(".toolbar [role=status]"), page.evaluate("history.length")
    expect(search).to_be_visible()  # a key press does not wait for that
    for letter, encoded in zip("tud", ("t", "tu", "tud"), strict=True):
        search.press(letter)
        page.wait_for_url(f"**search={encoded}")
    expect(status).to_have_text("27 matching runs")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".pager")).to_contain_text("Page 2 of 2")
    state.select_option("hung")
    expect(status).to_have_text("0 matching runs")
    assert page.evaluate("history.length") == steps + 3

    page.go_back()
    expect(page.locator(".run-name")).to_have_count(2)
    expect(state).to_have_value("")
    page.go_back()
    expect(page.locator(".pager")).to_contain_text("Page 1 of 2")
    page.go_back()
    expect(search).to_have_value("")
    expect(status).to_be_empty()
    for _ in range(3):
        page.go_forward()
    expect(state).to_have_value("hung")
    expect(search).to_have_value("tud")
    page.get_by_role("button", name="Clear filters").click()
    expect(page.locator(".run-name")).to_have_count(25)
    assert not query_of(page)


def test_a_page_past_the_end_becomes_the_last(listed, page):
    for stale in (9, 10**30):
        page.goto(f"{listed.url}/?project=sweeps&page={stale}")
        expect(page.locator(".pager")).to_contain_text("Page 2 of 2")
        assert query_of(page) == "project=sweeps&page=2"
    for name in ("Étude 0", "Étude 1"):
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("button", name="Delete 2 runs").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator(".run-name")).to_have_count(25)
    assert query_of(page) == "project=sweeps"
    assert not page.locator(".pager").count()
    for name in ("Étude 0", "Étude 1"):
        add_run(listed, name, "sweeps")


def test_every_filter_that_is_on_is_shown(listed, page, axe):
    page.goto(f"{listed.url}/?project=gone&state=bogus&page=x&search=%0A{'y' * 300}")
    expect(page.locator("#toast")).to_contain_text("unknown state")
    expect(page.locator("main")).to_contain_text("No run matches")
    expect(page.get_by_label("Project")).to_have_value("gone")
    expect(page.get_by_label("Search runs")).to_have_value(f" {'y' * 199}")
    assert query_of(page) == f"project=gone&search=+{'y' * 199}"
    page.evaluate(axe)
    assert not page.evaluate("axe.run('main', {resultTypes: ['violations']})")["violations"]


def test_a_tally_leads_to_the_runs_that_it_counts(listed, page):
    add_run(listed, "broken", "tallied", exit_code=1)
    page.goto(f"{listed.url}/?search=tude")
    page.get_by_role("link", name="1 in trouble").click()
    expect(page.locator(".run-name")).to_have_text(["broken"])


def test_focus_selected_text_and_a_click_stay_with_their_run(listed, page):
    for name in ("one", "two"):
        add_run(listed, name, "arrivals")
    page.goto(f"{listed.url}/?project=arrivals")
    names, tick = page.locator(".run-name"), page.get_by_label("Select one")
    tick.press("Space")
    names.first.evaluate("name => getSelection().selectAllChildren(name)")
    add_run(listed, "three", "arrivals")
    expect(names).to_have_text(["three", "two", "one"])
    expect(tick).to_be_focused()
    expect(page.locator("input:checked")).to_have_accessible_name("Select one")
    assert page.evaluate("`${getSelection()}`") == "two"

    names.nth(1).hover()
    page.mouse.down()
    add_run(listed, "four", "arrivals")
    expect(names).to_have_text(["three", "two", "one", "four"])
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("two")
    page.go_back()
    names.nth(1).hover()
    add_run(listed, "five", "arrivals")
    expect(names).to_have_text(["five", "four", "three", "two", "one"])  # the pointer is at rest


def test_any_keyed_list_keeps_focus_and_selection_in_every_order(listed, page):
    page.goto(f"{listed.url}/explain")
    faults = page.evaluate("""async () => {
      const { el, render } = await import("./static/lib/dom.js");
      const list = document.body.appendChild(el("div"));
      const show = (keys) =>
        render(list, [...keys].map((k) => el("p", { "data-key": k }, el("a", { href: k }, k))));
      const orders = (keys) =>
        keys ? [...keys].flatMap((k) => orders(keys.replace(k, "")).map((o) => k + o)) : [""];
      return [...orders("abcd"), ...orders("bxy")].filter((order) => {
        show("abcd");
        const link = list.querySelector("[href=b]");
        link.focus();
        getSelection().selectAllChildren(link);
        show(order);
        const isKept = document.activeElement === link && `${getSelection()}` === "b";
        return !isKept || list.textContent !== order;
      });
    }""")
    assert not faults


def test_the_picker_and_the_output_fold_and_count_as_the_list_does(listed, page):
    lines = [wire.OutputLine(n / 1000, f"Gro\u0308ße {n}") for n in range(250)]
    run_id = add_run(listed, "Модель", "printing", output=[*lines, wire.OutputLine(1, "Öl")])
    page.goto(f"{listed.url}/compare")
    page.get_by_label("Search for A").fill("\u200bМОДЕЛЬ\u00a0")  # noqa: RUF001
    expect(page.get_by_label("Run A").locator("option").last).to_have_text(re.compile("^Модель"))
    expect(page.locator(".picker").first).to_contain_text("1 run in the menu")
    page.goto(f"{listed.url}/runs/{run_id}")
    status = page.locator("#output [role=status]")
    page.get_by_label("Search the output").fill(" GRÖSSE\u00a0")
    expect(status).to_have_text("250 matching lines")
    page.get_by_label("Search the output").fill("össe 249")
    expect(status).to_have_text("1 matching line")
    expect(page.locator("#output mark")).to_have_text("o\u0308ße 249")
