"""A server's files: on a network disk, damaged, deleted, and too few of them allowed."""

import contextlib
import os
import resource
import signal
import sqlite3
import subprocess
import time

import pytest
from websockets.exceptions import WebSocketException

from stallwatch._core import wire
from stallwatch._link.connection import open_connection
from stallwatch._settings import Settings
from support.agents import agent, hello, step_table
from support.basics import BIN, clean_environment, lacks, system_program, wait_for
from support.manual import examples
from support.server import Server

STEPS = """
    import os, time, stallwatch
    for _ in range(5):
        stallwatch.step()
    while not os.path.exists("go"):
        time.sleep(0.05)
    for _ in range(5):
        stallwatch.step()
"""


class Mounts:
    """A mount namespace, in which `share` is a FUSE mount, and /var/tmp is `scratch`."""

    def __init__(self, folder):
        bindfs = system_program("bindfs", package="bindfs")
        if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
            lacks("needs root and /dev/fuse")
        self.share, self.scratch = folder / "share", folder / "scratch"
        for each in (self.share, self.scratch, folder / "behind"):
            each.mkdir()
        script = (
            f"mount --bind scratch /var/tmp && exec {bindfs} -f -o subtype=glusterfs behind share"
        )
        self.daemon = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], cwd=folder)
        table = f"/proc/{self.daemon.pid}/mounts"
        wait_for(lambda: str(self.share) in subprocess.check_output(["cat", table], text=True))
        self.program = folder / "stallwatch"
        enter = f"nsenter --mount --target={self.daemon.pid}"
        self.program.write_text(f'#!/bin/sh\nexec {enter} {BIN / "stallwatch"} "$@"\n')
        self.program.chmod(0o755)

    def run(self, home, *words):
        environment = clean_environment(home)
        return subprocess.run(
            [self.program, *words], env=environment, capture_output=True, text=True
        )

    def close(self):
        self.daemon.kill()
        self.daemon.wait()


@pytest.fixture
def mounts(tmp_path, cleanup):
    return cleanup(Mounts(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("words", [("serve", "--port", "0"), ("token", "list")])
def test_a_server_started_by_hand_refuses_a_network_disk(mounts, words):
    done = mounts.run(mounts.share, *words)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "on a network disk (fuse.glusterfs)" in done.stderr
    assert "PostgreSQL" in done.stderr
    assert "block volume" in done.stderr
    assert not list(mounts.scratch.iterdir())


def test_a_database_that_was_moved_is_found_and_its_owner_told(mounts, new_server):
    try:
        first = mounts.run(mounts.share, "run", "--name", "moved", "--", "true")
    finally:
        mounts.run(mounts.share, "serve", "--stop")
    assert "its runs are kept in /var/tmp/stallwatch-" in first.stderr
    for tense in ("is", "was"):
        if tense == "was":
            enter = ["nsenter", "--mount", f"--target={mounts.daemon.pid}"]
            subprocess.run([*enter, "mount", "-t", "tmpfs", "none", mounts.share], check=True)
        server = new_server(program=mounts.program, STALLWATCH_HOME=mounts.share)
        assert server.run("moved")
        assert f"since {mounts.share} {tense} on a network disk. It is lost" in server.log
        server.kill()


def test_a_dead_mount_elsewhere_holds_nothing_up(mounts, new_server):
    mounts.daemon.send_signal(signal.SIGSTOP)
    assert new_server(program=mounts.program).get("/healthz")["status"] == "ok"


def damage(database):
    """Overwrites the first page of the table that every batch of steps goes into."""
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'chunks'"
        [[page]], [[page_bytes]] = connection.execute(query), connection.execute("PRAGMA page_size")
    with open(database, "r+b") as file:
        file.seek((page - 1) * page_bytes)
        file.write(b"\xff" * page_bytes)


def until_unhealthy(server):
    wait_for(lambda: server.http.get("/healthz").status_code == 503, explain=lambda: server.log)
    return server.http.get("/healthz").json()["damage"]


def test_a_damaged_page_is_unhealthy_and_said_once(new_server):
    server = new_server()
    server.kill()
    damage(server.home / "stallwatch.db")
    server.start()
    with agent(server, hello("first")) as rank:
        refusal = rank.ask(wire.Batch(1, 1, [step_table(0, [1])]))
    assert (refusal.retry, refusal.reason) == (
        True,
        "the database is damaged; see the server's log",
    )
    assert until_unhealthy(server) == "the database is damaged"
    with agent(server, hello("second")) as rank:
        assert rank.welcome == refusal
    assert server.log.count("the database is damaged") == server.log.count("Restore the") == 1


@pytest.mark.parametrize("pattern", ["stallwatch.db", "stallwatch.db*", "stallwatch.db-wal"])
def test_nothing_is_lost_with_a_deleted_database(new_server, new_job, pattern):
    server = new_server()
    database, job = server.home / "stallwatch.db", new_job(server).write(STEPS).start()
    job.until(lambda: server.run(job.name).get("steps") == 5 and len(server.steps(job.name)) == 5)
    for path in server.home.glob(pattern):
        path.unlink()
    (job.folder / "go").touch()
    assert "deleted or replaced; see the server's log" in job.wait().stderr
    assert until_unhealthy(server) == "the database's file was deleted or replaced"
    assert server.log.count("Restore the") == 1

    [rescue] = examples("how-to/back-up-and-upgrade.md", "Save a deleted database", "sh")
    restore = examples("how-to/back-up-and-upgrade.md", "Back up and restore", "sh")[1]
    environment = clean_environment("", DB=database, PID=server.process.pid)
    subprocess.run(rescue, shell=True, check=True, cwd=job.folder, env=environment)
    server.process.terminate()
    server.process.wait()
    subprocess.run(restore, shell=True, check=True, cwd=job.folder, env=environment)
    server.start()
    home = {"STALLWATCH_HOME": job.folder / "home"}
    new_job(server).start("stallwatch", "sync", monitored=False, **home).wait()
    assert [row["step"] for row in server.steps(job.name)] == [*range(1, 11)]


@pytest.mark.slow
def test_the_server_raises_its_soft_limit_on_files(tmp_path, cleanup):
    program = tmp_path / "limited"
    program.write_text(f'#!/bin/sh\nulimit -Sn 256\nexec {BIN / "stallwatch"} "$@"\n')
    program.chmod(0o755)
    server = cleanup(Server(tmp_path, program=program))
    soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 256


def test_with_few_files_agents_are_told_why_and_pages_and_alerts_still_work(
    tmp_path, cleanup, slack
):
    program = tmp_path / "limited"
    program.write_text(f'#!/bin/sh\nulimit -n 256\nexec {BIN / "stallwatch"} "$@"\n')
    program.chmod(0o755)
    server = cleanup(Server(tmp_path, program=program, STALLWATCH_SLACK_WEBHOOK=slack.url))
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(agent(server, hello(f"run{n}"))) for n in range(128)]
        assert all(isinstance(rank.welcome, wire.Welcome) for rank in ranks)
        with agent(server, hello("surplus")) as surplus:
            assert surplus.welcome.retry
            assert (
                "only 256 files, enough for 128 agents; raise `ulimit -n`" in surplus.welcome.reason
            )
        assert server.run("run0")
        reasons = set()
        for _ in range(200):  # a crowd that has connected, and not said hello yet
            try:
                stack.enter_context(open_connection(server.url, Settings()))
            except (OSError, WebSocketException) as error:
                reasons.add(str(error))
        assert any("HTTP 503: the server may open only 256 files" in each for each in reasons)
        error = wire.Error("ValueError", "among the crowd")
        ranks[0].ask(wire.Batch(1, 1, ending=wire.Ending(error=error)))
        wait_for(lambda: "among the crowd" in str(slack.messages), explain=lambda: server.log)
    assert server.log.count("ulimit -n") == 1
    assert "Too many open files" not in server.log


def test_status_survives_a_terminal_that_is_not_utf_8(server):
    with agent(server, hello(f"rocket{time.time_ns()}", name="lift-off 🚀")):
        for encoding in ("ascii", "latin-1"):
            environment = clean_environment("", PYTHONIOENCODING=encoding)
            command = [BIN / "stallwatch", "status", "lift-off", "--server", server.url]
            assert b"lift-off ?" in subprocess.check_output(command, env=environment)
