"""The GPUs page in a browser. The driver is a stand-in, or the ranks are played."""

import re

from playwright.sync_api import expect

from stallwatch._core import wire
from support.agents import agent, hello
from support.basics import wait_for
from support.driver import set_gpu
from support.storage import Store

TRAIN = """
    import os, time
    from support.driver import set_gpu
    from support.training import Model, inputs, sgd

    set_gpu(0, processes=(os.getpid(), 9000), memory=(16000, 9000))
    optimizer = sgd(model := Model())
    while not os.path.exists("stop"):
        model(inputs()).sum().backward()
        optimizer.step()
        time.sleep(0.05)
"""


def row_of(page, index):
    return page.locator("tbody tr", has=page.get_by_text(f"GPU {index}", exact=True))


def cell(page, index, heading):
    return row_of(page, index).locator(f"[data-label={heading}]")


def report(server, host, *gpus, **options):
    """A short job that has ended."""
    with agent(server, hello(f"on-{host}", host=host), **options) as rank:
        rank.ask(wire.Batch(0, 1, gpus=list(gpus), ending=wire.Ending(0)))


def test_from_the_driver_to_an_admin_who_deals_with_it(new_server, new_job, driver, page):
    server, variables = new_server(), driver(gpus=4)
    folder = variables["TEST_NVML"]
    set_gpu(1, folder, ecc=(0, 0))
    set_gpu(2, folder, ecc=(0, 3))
    set_gpu(3, folder, memory=(16000, 15000))  # of a process in another container
    job = new_job(server).write(TRAIN).start(**variables)
    page.goto(f"{server.url}/gpus")
    for index, use in enumerate([job.name, "Free", "Idle", "by a process that no run reports"]):
        expect(cell(page, index, "Use")).to_contain_text(use)
    expect(cell(page, 2, "Health")).to_contain_text("3 uncorrectable memory errors, already")
    expect(page.locator("tbody tr").first).to_contain_text("GPU 2")
    expect(page.get_by_role("button", name="Retire")).to_have_count(0)

    set_gpu(0, folder, xids=31)
    set_gpu(1, folder, ecc=(0, 1), xids=48)
    expect(cell(page, 0, "Health")).to_contain_text("Xid 31: usually a program's fault")
    expect(row_of(page, 1).locator(".badge")).to_have_count(2)
    expect(page).to_have_title(re.compile("2 to check"))
    expect(row_of(page, 1)).not_to_contain_text(job.name)
    assert not server.alarms(job.name)

    row_of(page, 1).get_by_role("button", name="Mark as dealt with").click()
    expect(cell(page, 1, "Health")).to_contain_text("Dealt with")
    expect(page).to_have_title(re.compile("1 to check"))
    set_gpu(1, folder, xids=(48, 48))
    expect(row_of(page, 1).locator(".badge")).to_have_text(["Xid 48"])

    (job.folder / "stop").touch()
    run_id = job.wait().until_state("finished")["id"]
    server.http.delete(f"/api/v1/runs/{run_id}").raise_for_status()
    page.goto("about:blank")
    server.kill()
    server.start()
    page.goto(f"{server.url}/gpus")
    expect(page.locator("[data-label=Use]")).to_have_text([re.compile("Unknownlast seen")] * 2)
    expect(cell(page, 1, "Health")).to_contain_text("errors rose to 1")
    expect(page.locator("main")).not_to_contain_text(job.name)


def test_a_run_that_lost_contact_leaves_its_card_unknown(new_server, page):
    server = new_server(STALLWATCH_NO_CONTACT_AFTER="2")
    with agent(server, hello("vanished")) as rank:
        table = wire.Table("gpu", "GPU-a", [0], {"memory_used_mib": [9000]})
        rank.ask(wire.Batch(0, 1, [table], gpus=[wire.Gpu("GPU-a", 0, process_mib={100: 9000})]))
    page.goto(f"{server.url}/gpus?show=unknown")
    expect(cell(page, 0, "Use")).to_contain_text("vanished lost contact while on it")
    expect(page.locator(".page-head")).to_contain_text("0 free")


def test_only_an_admin_of_the_whole_server_retires_a_host(new_server, cleanup, page):
    server = new_server("--auth")
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))
    admin, others = store.token("admin"), [store.token("viewer"), store.token("admin", "default")]
    server.http.headers["Authorization"] = f"Bearer {admin}"
    signed = {"additional_headers": {"Authorization": f"Bearer {admin}"}}
    report(server, "old", wire.Gpu("GPU-a", 0, lost=True), **signed)
    wait_for(lambda: server.run("on-old")["state"] == "finished")

    def post(path, token=admin, **body):
        headers = {"Authorization": f"Bearer {token}"}
        return server.http.post(f"/api/ui/{path}", json=body, headers=headers).status_code

    for token in [*others, admin]:
        page.context.clear_cookies()
        page.goto(f"{server.url}/sign-in?next=gpus")
        page.locator("[name=token]").fill(token)
        page.keyboard.press("Enter")
        expect(cell(page, 0, "Health")).to_contain_text("Drain the host")
        expect(page.locator("main button")).to_have_count(2 * (token == admin))
        page.goto("about:blank")
    for token in others:
        assert post("hosts/retire", token, host="old", retired=True) == 403
        assert post("gpus/review", token, uuid="GPU-a", dealt_with_until=1) == 403
    assert post("hosts/retire", host="other", retired=True) == 404
    assert post("hosts/retire", host="\0", retired=True) == 422
    assert post("gpus/review", uuid="GPU-b", dealt_with_until=1) == 404

    page.goto(f"{server.url}/gpus")
    page.get_by_role("button", name="Mark as dealt with").click()
    expect(cell(page, 0, "Health")).to_contain_text("Dealt with by admin")
    page.get_by_role("button", name="Undo").click()
    expect(page).to_have_title(re.compile("1 to check"))
    page.get_by_role("button", name="Retire old").click()
    expect(page.locator(".fleet")).to_have_count(0)
    expect(page).not_to_have_title(re.compile("to check"))
    page.get_by_label("Show").select_option("retired")
    page.reload()
    expect(page.locator(".fleet")).to_contain_text("Retired by admin")
    page.get_by_role("button", name="Bring back old").click()
    page.get_by_label("Show").select_option("")
    page.get_by_role("button", name="Retire old").click()
    expect(page.locator(".fleet")).to_have_count(0)
    with agent(server, hello("again", host="old"), **signed) as rank:
        rank.ask(wire.Batch(0, 1, gpus=[wire.Gpu("GPU-a", 0, lost=True)]))
        expect(page.locator(".fleet h2")).to_have_text("old")
        assert post("hosts/retire", host="old", retired=True) == 409


def test_among_1024_cards_the_troubled_come_first_and_the_address_holds_the_view(new_server, page):
    server = new_server()
    for host in range(32):
        gpus = [wire.Gpu(f"GPU-{host}-{index}", index) for index in range(32)]
        gpus[7].xids = {20: [63], 30: [79]}.get(host, [])
        report(server, f"n{host:02}", *gpus)
    page.goto(f"{server.url}/gpus")
    expect(page.locator(".page-head")).to_contain_text("1,024 GPUs on 32 hosts")
    hosts = page.locator(".fleet h2")
    expect(hosts).to_have_text(["n30", "n20", *(f"n{host:02}" for host in range(10))])
    page.get_by_role("button", name="Show more").click()
    page.reload()
    expect(hosts).to_have_count(24)
    page.get_by_label("Show").select_option("check")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Search GPUs").fill(" XID 63 ")
    page.reload()
    expect(hosts).to_have_text(["n20"])
    expect(page.get_by_label("Show")).to_have_value("check")
    page.go_back()
    expect(hosts).to_have_count(24)
    expect(page.get_by_label("Search GPUs")).to_have_value("")
