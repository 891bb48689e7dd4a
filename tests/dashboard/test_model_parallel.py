"""The pages of jobs with stages, tensor ranks and roles."""

import contextlib
import re
import subprocess
import types

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from stallwatch._core.findings import Suspect
from stallwatch_server.store.ingest.registration import register
from support.agents import hello
from support.basics import BIN, clean_environment, wait_for
from support.fleets import Mesh, PlayedMesh
from support.server import Server
from support.storage import Store, delivery

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("model parallel pages")]

MARKUP = '<img src="x"><a href="x">b</a>'
LARGE = Mesh(8, 8, 16)


def waits(*entries):
    return {
        "waits": [dict(zip(("ranks", "operation", "for_ranks"), e, strict=True)) for e in entries]
    }


STORED = {
    "large": {"suspects": [Suspect(421)], "evidence": {"waits": LARGE.folded_waits({421})}},
    "ring": {"evidence": waits(([0, 1, 2], "send", [0, 1, 2]), ([3], MARKUP, [0]))},
    # The first release listed each wait with all that it lacks, and a mismatch as one wait.
    "older-chain": {
        "suspects": [Suspect(2)],
        "evidence": waits(([0], "barrier", [1, 2]), ([1], "recv", [2]), ([3], None, [])),
    },
    "older-mismatch": {
        "evidence": waits(([0, 1], "barrier or all_reduce", []))
        | {
            "sides": [
                {"ranks": [0], "operation": "barrier"},
                {"ranks": [1], "operation": "all_reduce"},
            ]
        }
    },
    "stage": {
        "kind": "straggler",
        "cause": "partition",
        "severity": "warning",
        "suspects": [Suspect(rank, host=f"node-{rank // 8}") for rank in range(896, 1024)],
        "evidence": {"step_ms_before": 12_000},
    },
}


def store_a_large_run(store):
    keys = [store.join("large", rank, LARGE.size, at=1) for rank in range(LARGE.size)]
    batches = (wire.Batch(1, 1, layout=LARGE.layout(rank)) for rank in range(LARGE.size))
    for written in [
        store.writer.store(delivery(*pair, 1)) for pair in zip(keys, batches, strict=True)
    ]:
        written.result()
    for name, fields in STORED.items():
        store.save("large", id=name, state="open" if name == "large" else "resolved", **fields)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A stored run of 1,024 ranks, a hung one of 16, and one with two roles that has ended."""
    home = tmp_path_factory.mktemp("meshes")
    with contextlib.closing(Store(f"sqlite:///{home}/test.db")) as store:
        store_a_large_run(store)
    with contextlib.closing(Server(home, "--db", store.url)) as server:
        roles = PlayedMesh(server, "roles", Mesh(2, 1, 2), rollout=2, roles=(MARKUP, "rollout"))
        roles.end(exit_code=0)
        hung = PlayedMesh(server, "hung", Mesh(2, 4, 2), 240, heavy=1, slow=2)
        with contextlib.closing(hung):

            def found(cause):
                return wait_for(lambda: [f for f in server.alarms("hung") if f["cause"] == cause])

            [partition] = found("partition")
            hung.stuck = {9, 14}
            found("stuck_rank")
            yield types.SimpleNamespace(
                server=server,
                hung=hung,
                roles=roles,
                partition_url=f"{hung.url}/findings/{partition['id']}",
                large_url=f"{server.url}/runs/large",
            )


def expect_rows(page, *rows):
    expect(page.locator(".abreast")).to_have_count(len(rows))
    for at, names in enumerate(rows):
        expect(page.locator(".abreast").nth(at).locator("strong")).to_have_text(names)


def test_a_hang_is_drawn_from_its_roots_and_they_are_marked_in_the_layout(site, page):
    page.goto(site.hung.url)
    expect_rows(
        page, ["Rank 9", "Rank 14"], ["Ranks 1, 6", "Ranks 8, 10-13, 15"], ["Ranks 0, 2-5, 7"]
    )
    expect(page.locator(".party.root.suspect .where")).to_have_text(
        ["stage 1, tensor rank 1", "stage 1, tensor rank 2"]
    )
    expect(page.locator(".operation")).to_have_text(
        ["recvmesh_pp", "all_gathermesh_tp", "recvmesh_pp"]
    )
    expect(page.locator(".arrows .shaft")).to_have_count(5)
    expect(page.locator(".deadlock")).to_have_count(0)
    expect(page.locator(".waits li").nth(2)).to_have_text(
        "Ranks 1, 6 wait in recv (mesh_pp) for ranks 9, 14"
    )
    expect(page.locator("#layout h3")).to_have_text(
        re.compile(r"^2 stages . 4 tensor ranks . 2 replicas$")
    )
    expect(page.locator(".places .cells")).to_have_text(
        ["04", "15", "26", "37", "812", "913", "1014", "1115"]
    )
    expect(page.locator(".cells > span:has(.suspect)")).to_have_text(["9", "14"])
    expect(page.locator(".tile").nth(6)).to_contain_text("stage 0, tensor rank 2")


def test_the_heatmap_tells_a_heavy_stage_from_a_slow_rank_and_keeps_its_order(site, page):
    def expect_bands(*labels):
        page.locator("#anatomy").scroll_into_view_if_needed()
        expect(page.locator("#lateness .ytick")).to_have_text(list(labels))

    def coloured(trace):
        drawn = page.evaluate(f"document.querySelector('#lateness').data[{trace}]")
        rows = zip(drawn["text"], drawn["z"], strict=True)
        return [names[-1] for names, row in rows if max(filter(None, row), default=0) > 10]

    page.goto(site.hung.url)
    expect_bands("stage 0", "stage 1")
    assert (coloured(0), coloured(1)) == (["rank 2 (stage 0, tensor rank 2)"], ["stage 1"])
    expect(page.locator("#anatomy .name")).to_have_text(["All 16", "Stage 0", "Stage 1", "Rank 2"])
    page.get_by_label("Order of the heatmap").select_option("host")
    expect_bands("node-00", "node-01")
    page.reload()
    expect_bands("node-00", "node-01")
    assert coloured(0) == ["rank 2 (stage 0, tensor rank 2, node-00)"]


def test_1024_ranks_fold_to_a_few_boxes_and_a_map(site, page):
    page.goto(f"{site.large_url}/findings/large")
    expect_rows(
        page,
        ["Rank 421"],
        ["Ranks 293, 549", "15 ranks", "Ranks 416-420, 422, 423"],
        ["16 ranks", "135 ranks"],
        ["848 ranks"],
    )
    expect(page.locator(".party", has_text="15 ranks")).to_contain_text("stage 3, tensor rank 5")
    page.goto(site.large_url)
    expect(page.locator(".places .cell")).to_have_count(1024)
    expect(page.locator(".cells").nth(3 * 8 + 5).locator(".suspect")).to_have_count(1)


def test_above_1024_ranks_the_map_has_a_cell_for_each_host(tmp_path, cleanup, page):
    ranks = 1032
    with contextlib.closing(Store(f"sqlite:///{tmp_path}/test.db")) as store:
        with store.database.write() as connection:
            for rank in range(ranks):
                greeting = hello("wide", rank, ranks)
                greeting.host = f"node-{rank // 8}"
                register(connection, greeting, 1)
        store.save("wide", state="open", suspects=[Suspect(421)])
    page.goto(f"{cleanup(Server(tmp_path, '--db', store.url)).url}/runs/wide")
    expect(page.locator(".map .cell")).to_have_count(ranks // 8)
    expect(page.locator(".map .suspect")).to_have_attribute(
        "title", "node-52 · 1 suspect, 7 silent"
    )


@pytest.mark.parametrize(
    ("finding", "rows", "circling"),
    [
        ("ring", [["Ranks 0-2"], ["Rank 3"]], ["Ranks 0-2"]),
        ("older-chain", [["Rank 2", "Rank 3"], ["Rank 0", "Rank 1"]], []),
        ("older-mismatch", [["Rank 0", "Rank 1"]], ["Rank 0", "Rank 1"]),
    ],
)
def test_circles_and_the_findings_of_an_older_release(site, page, finding, rows, circling):
    page.goto(f"{site.large_url}/findings/{finding}")
    expect_rows(page, *rows)
    expect(page.locator(".circling strong")).to_have_text(circling)
    expect(page.locator(".landing .head")).to_have_count(len(circling))
    expect(page.locator("main img, main a[href=x]")).to_have_count(0)


def test_findings_with_no_suspect_and_with_a_whole_stage(site, page):
    page.goto(site.partition_url)
    expect(page.locator(".amounts .name")).to_have_text(["Stage 0", "Stage 1"])
    expect(page.locator(".amounts .number").last).to_have_text(re.compile(r"^6\d\d ms$"))
    expect(page.locator(".suspects")).to_have_count(0)
    page.goto(f"{site.large_url}/findings/stage")
    expect(page.locator(".chip")).to_have_text(["ranks 896-1023 · stage 7 · 16 hosts"])
    expect(page.locator(".figures")).to_have_text("Step time before12 s")


def test_roles_are_shown_apart_and_stay_text(site, page):
    page.goto(site.roles.url)
    expect(page.locator(".role > strong")).to_have_text([MARKUP, "rollout"])
    page.locator("#lateness").scroll_into_view_if_needed()  # only charts in view are redrawn
    page.get_by_label("Order of the heatmap").select_option("role")
    expect(page.locator("#lateness .ytick")).to_have_text([re.compile("b</a>$"), "rollout"])
    expect(page.locator("main img, main a[href=x], main svg a")).to_have_count(0)


def test_status_and_report_give_the_layout(site):
    def printed(command):
        words = [BIN / "stallwatch", command, "hung", "--server", site.server.url]
        return subprocess.check_output(words, env=clean_environment(site.server.home), text=True)

    status, report = printed("status"), printed("report")
    assert all("Layout: 2 stages x 4 tensor ranks x 2 replicas" in out for out in (status, report))
    assert re.search(r"\| 15 \|.*\| stage 1, tensor rank 3 \|", report)


def test_they_are_accessible_in_both_themes_and_fit_a_phone(site, page, axe):
    views = {
        site.hung.url: ".ramp",
        f"{site.large_url}/findings/large": ".graph",
        site.partition_url: ".amounts",
    }
    for url, last_to_appear in views.items():
        page.goto(url)
        page.locator(last_to_appear).first.wait_for()
        page.evaluate(axe)
        for theme, width in (("light", 1280), ("dark", 360)):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size({"width": width, "height": 800})
            expect(page.locator("html")).to_have_attribute("data-theme", theme)
            found = page.evaluate("axe.run({exclude: '.plot *'}, {resultTypes: ['violations']})")
            assert not [(v["id"], v["nodes"][0]["html"]) for v in found["violations"]], (url, theme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, url
