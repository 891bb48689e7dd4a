"""Links and commands that a team server prints work for someone on another machine."""

import ipaddress
import re
import socket
import subprocess
import types
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from stallwatch_server import links
from stallwatch_server.settings import Settings
from support.basics import clean_environment, wait_for
from support.fleets import PlayedRun
from support.teams import TeamServer, visit

ADDRESSES = {
    "lo": ["127.0.0.1", "::1"],
    "docker0": ["172.17.0.1"],
    "eth0": ["fe80::1%eth0", "fd00::5", "10.0.0.5"],
    "ib0": ["10.9.0.5"],
}


@pytest.mark.parametrize(
    ("host", "interfaces", "name", "resolves_to", "expected"),
    [
        ("0.0.0.0", ADDRESSES, "gpu1.example.com", "10.0.0.5", "gpu1.example.com"),
        ("0.0.0.0", ADDRESSES, "gpu1.example.com", "127.0.1.1", "10.0.0.5"),
        ("0.0.0.0", ADDRESSES, "gpu1.example.com", "fd00::5", "10.0.0.5"),
        ("0.0.0.0", ADDRESSES, "gpu1", "10.9.0.5", "10.9.0.5"),
        ("::", ADDRESSES, "gpu1", "127.0.0.1", "10.0.0.5"),
        ("::", {"eth0": ["fe80::1%eth0", "fd00::5"]}, "gpu1", "::1", "[fd00::5]"),
        ("0.0.0.0", {"lo": ["127.0.0.1"]}, "gpu1", "127.0.0.1", "gpu1"),
        ("monitor.example.com", ADDRESSES, "gpu1", "10.0.0.5", "monitor.example.com"),
        ("127.0.0.1", ADDRESSES, "gpu1", "10.0.0.5", "127.0.0.1"),
    ],
)
def test_the_host_of_links(monkeypatch, tmp_path, host, interfaces, name, resolves_to, expected):
    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return types.SimpleNamespace(family=family, address=address)

    entries = {interface: list(map(entry, own)) for interface, own in interfaces.items()}
    states = dict.fromkeys(interfaces, types.SimpleNamespace(isup=True))
    (tmp_path / "route").write_text("Iface Destination\ndocker0 000011AC\neth0 00000000\n")
    monkeypatch.setattr(links, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(links.psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(links.psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu1")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, name, (resolves_to, 0))])
    assert links.public_url(Settings(host=host), 80) == f"http://{expected}:80"


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_server_on_every_address_gives_links_that_a_colleague_opens(
    host, tmp_path, cleanup, slack, browser
):
    if not links._own_addresses(False) or (host == "::" and not socket.has_dualstack_ipv6()):
        pytest.skip("this machine has no such network address")
    server = cleanup(TeamServer(tmp_path, "--host", host, STALLWATCH_SLACK_WEBHOOK=slack.url))
    [root] = re.findall(r"Stallwatch is at (\S+)", server.log)
    assert not ipaddress.ip_address(socket.gethostbyname(urlsplit(root).hostname)).is_loopback
    run = cleanup(PlayedRun(server, "shared", 2, 20))
    run.stuck = 1
    [link] = set(
        re.findall(r"http://[\w.:/-]+/findings/\w+", str(wait_for(lambda: slack.messages)))
    )
    assert link.startswith(f"{root}/runs/{run.id}/")
    with visit(browser, link, server.token("viewer", "colleague")) as tab:
        expect(tab.locator("#verdict")).to_contain_text("stuck")
    assert f"{root}/runs/{run.id}" in server.command("status")
    assert f"watch this run at {root}/runs/" in server.command("run", "--", "true")
    with visit(browser, run.url, server.admin) as tab:  # on the server's own machine
        tab.get_by_role("button", name="Copy as Markdown").click()
        expect(tab.locator("#toast")).to_have_text("Copied")
        assert link in tab.evaluate("navigator.clipboard.readText()")


def test_the_commands_of_an_empty_list_work_as_printed(tmp_path, cleanup, new_job, browser):
    server = cleanup(TeamServer(tmp_path / "server", "--db", "sqlite:///team's.db"))

    def on_the_servers_machine(command):
        environment = clean_environment(server.home)
        return subprocess.check_output(["sh", "-c", command], env=environment, text=True).strip()

    with visit(browser, server.url, server.admin) as tab:
        make_token = tab.locator("code", has_text="token create").inner_text()
    ingest = on_the_servers_machine(make_token)
    viewer = on_the_servers_machine(make_token.replace("ingest", "viewer --project 'a b; $c'"))

    def run_as_printed(command, **variables):
        job = new_job()
        (job.folder / "train.py").write_text("print('trained')")
        (job.folder / "typed").write_text(f"{ingest}\n")
        job.start("sh", "-c", f"exec <typed; {command}", monitored=False, **variables).wait()
        assert "cannot report" not in job.stderr
        return job.name

    told = server.command("status", "--server", server.url, STALLWATCH_TOKEN=viewer)
    with visit(browser, server.url, viewer) as tab:
        printed = tab.locator("code", has_text="torchrun").inner_text()
        assert "token create" not in tab.locator("main").inner_text()
        assert f"demo --server {server.url}" in tab.locator("main").inner_text()
        for name in (
            run_as_printed(printed),
            run_as_printed(told.partition("with: ")[2], STALLWATCH_TOKEN=viewer),
        ):
            expect(tab.get_by_role("row").filter(has_text=name)).to_contain_text("Finished")
