"""However brief a job is and however slow its server, its last word arrives."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import types

import httpx
import pytest

from stallwatch._core import wire
from support.agents import agent, hello
from support.basics import BIN, clean_environment, wait_for
from support.slack import Receiver

WORKS, TYPO = ["true"], [sys.executable, "-S", "-c", "pritn(1)"]


def start(home, name, command, **variables):
    return subprocess.Popen(
        [BIN / "stallwatch", "run", "--name", name, "--", *command],
        env=clean_environment(home, **variables),
        stderr=subprocess.DEVNULL,
    )


def run_together(home, count, **variables):
    """Returns the state that each should end in."""
    commands = {f"job-{n}": TYPO if n % 4 == 0 else WORKS for n in range(count)}
    jobs = [start(home, name, command, **variables) for name, command in commands.items()]
    assert [job.wait(120) for job in jobs] == [int(c is TYPO) for c in commands.values()]
    return {name: "failed" if c is TYPO else "finished" for name, c in commands.items()}


def await_states(url, expected):
    def states():
        listed = httpx.get(f"{url}/api/v1/runs?limit=100", trust_env=False, timeout=60).json()
        return {run["name"]: run["state"] for run in listed["runs"]}

    wait_for(lambda: states() == expected, explain=states)


@pytest.mark.slow
def test_twenty_jobs_race_to_start_the_local_server_and_each_ends(tmp_path, cleanup):
    hook = cleanup(Receiver())
    variables = {"STALLWATCH_WEBHOOK": hook.url, "STALLWATCH_WEBHOOK_SECRET": "s"}
    stop = [BIN / "stallwatch", "serve", "--stop"]
    cleanup(
        types.SimpleNamespace(close=lambda: subprocess.run(stop, env=clean_environment(tmp_path)))
    )
    expected = run_together(tmp_path, 20, **variables)
    [address] = tmp_path.glob("server-*.json")
    await_states(json.loads(address.read_text())["url"], expected)

    def told():
        return {(m["run"]["name"], m["event"]) for m in hook.messages if "server" not in m}

    failed = {(name, "opened") for name, state in expected.items() if state == "failed"}
    wait_for(lambda: told() == failed, explain=told)


def test_a_server_that_cannot_answer_until_the_jobs_are_gone_still_hears_them(new_server, tmp_path):
    server = new_server()
    with contextlib.closing(sqlite3.connect(next(server.home.glob("*.db")), timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        expected = run_together(tmp_path / "elsewhere", 2, STALLWATCH_SERVER=server.url)
    await_states(server.url, expected)


def test_the_local_server_fetches_what_it_was_too_slow_even_to_accept(new_server):
    server = new_server()
    server.process.send_signal(signal.SIGSTOP)
    expected = run_together(server.home, 2, STALLWATCH_SERVER=server.url)
    server.process.send_signal(signal.SIGCONT)
    await_states(server.url, expected)
    assert [finding["kind"] for finding in wait_for(lambda: server.alarms("job-0"))] == ["crash"]
    wait_for(lambda: not list((server.home / "spool").iterdir()))


def test_a_launcher_without_ranks_that_closes_its_connection_is_not_out_of_contact(
    new_server, cleanup
):
    hook = cleanup(Receiver())
    server = new_server(
        STALLWATCH_WEBHOOK=hook.url, STALLWATCH_WEBHOOK_SECRET="s", STALLWATCH_NO_CONTACT_AFTER="1"
    )
    with agent(server, hello("killed", role="launcher")) as killed:
        killed.ask(wire.Batch(1.0, 1))
    with agent(server, hello("cut-off", role="launcher")) as cut_off:
        cut_off.ask(wire.Batch(1.0, 1))
        wait_for(lambda: hook.messages)
    assert [(m["run"]["name"], m["event"]) for m in hook.messages] == [("cut-off", "no_contact")]
    assert server.run("killed")["state"] == "stopped"
