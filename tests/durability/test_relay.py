"""A host's ranks share one connection, and lose nothing whatever becomes of it."""

import contextlib
import os
import socket
import threading

import psutil
import pytest

from stallwatch._core import pacing, wire
from stallwatch._relay.channel import Channel
from stallwatch_server.store.records import runs
from stallwatch_server.store.records.snapshots import load_snapshot
from support.agents import agent, hello
from support.basics import system_program, wait_for
from support.driver import install_driver, set_gpu, uuid_of
from support.jobs import torchrun
from support.storage import Store

RANKS = 4
FOUR_RANKS = f"""
    import os, signal, sys, time, stallwatch
    from stallwatch._relay import lease
    lease.FIRST_WAIT_S, lease.RETRY_S = 0, 0.5

    for rank in range({RANKS}):
        if os.fork() == 0:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.environ.update(RANK=str(rank), WORLD_SIZE=os.environ.get("SIZE", "{RANKS}"))
            stallwatch.init(run_id=os.environ["STALLWATCH_NAME"])
            steps = 0
            while not os.path.exists("enough"):
                steps += 1
                stallwatch.step()
                time.sleep(0.02)
            os.write(1, b"%d %d\\n" % (rank, steps))
            sys.exit()
    sys.exit(any([os.wait()[1] for _ in range({RANKS})]))
"""


def relays(job):
    found = []
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            is_relay = any(word.endswith("_relay/process.py") for word in process.cmdline())
            found += [process] * (is_relay and len(process.threads()) > 1)
    return found


def connected(job):
    """The job's processes that have a connection to its server."""
    found = []
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            links = (link for link in process.net_connections() if link.status == "ESTABLISHED")
            found += [process for link in links if link.raddr.port == job.server.port]
    return found


def until_relayed(job, other_than=None):
    def only_the_relay():
        found = connected(job)
        return len(found) == 1 and found[0] != other_than and found[0] in relays(job) and found[0]

    job.until(lambda: job.server.run(job.name))  # a connection comes before its run is stored
    return job.until(only_the_relay)


def until_each_rank_goes_on(job):
    def counts():
        ranks = [row["rank"] for row in job.server.steps(job.name)]
        return [ranks.count(rank) for rank in range(RANKS)]

    before = counts()
    job.until(lambda: all(now > then + 100 for now, then in zip(counts(), before, strict=True)))


def finish_with_every_step(job):
    (job.folder / "enough").touch()
    job.wait().until_state("finished")
    rows = job.server.steps(job.name)
    for rank, steps in (map(int, line.split()) for line in job.stdout.splitlines()):
        assert [row["step"] for row in rows if row["rank"] == rank] == list(range(1, steps + 1))
    assert len(job.stdout.splitlines()) == RANKS


def test_a_killed_relay_is_replaced_and_a_frozen_one_is_passed_by(job):
    job.write(FOUR_RANKS).start(monitored=False)
    (first := until_relayed(job)).kill()
    (second := until_relayed(job, other_than=first)).suspend()
    job.until(lambda: len(connected(job)) == RANKS + 1)
    until_each_rank_goes_on(job)
    second.resume()
    until_relayed(job)
    finish_with_every_step(job)
    assert "cannot report" not in job.stderr
    assert not [alarm for alarm in job.server.alarms(job.name) if alarm["kind"] != "slowdown"]
    job.until(lambda: not job.processes())


def test_ranks_come_back_through_their_relay_after_an_outage(new_server, new_job):
    job = new_job(server := new_server()).write(FOUR_RANKS).start(monitored=False)
    relay = until_relayed(job)
    server.kill()
    job.until(lambda: "cannot report to" in job.stderr)
    server.start()
    assert until_relayed(job) == relay
    finish_with_every_step(job)
    assert job.stderr.count("cannot report to") == 1


def test_a_deleted_runs_ranks_hear_of_it(job):
    job.write(FOUR_RANKS).start(monitored=False)
    until_relayed(job)
    job.server.http.delete(f"/api/v1/runs/{job.name}").raise_for_status()
    job.until(lambda: "this run was deleted" in job.stderr and not connected(job))


def test_it_can_be_turned_off(job):
    job.write(FOUR_RANKS).start(monitored=False, STALLWATCH_RELAY="off")
    job.until(lambda: job.server.run(job.name))
    until_each_rank_goes_on(job)
    assert (relays(job), len(connected(job))) == ([], RANKS)


def test_a_very_large_job_waits_for_it_and_summarises_its_readings(job):
    job.write(FOUR_RANKS).start(monitored=False, SIZE="2048")
    until_relayed(job)

    def times():
        path = f"/api/ui/runs/{job.name}/series/process"
        series = job.server.get(path, column="rss_mib", only="0")
        lines = series["columns"].get("rss_mib", {}).get("lines", [])
        pairs = zip(series["times"], lines[0]["mean"], strict=True) if lines else ()
        return [time for time, value in pairs if value is not None]

    job.until(lambda: len(found := times()) > 2 and found[-1] - found[-3] >= 7)
    until_each_rank_goes_on(job)


def test_a_huge_job_keeps_the_slowest_pace_of_a_crowded_server(new_server, new_job, cleanup):
    server, size = new_server(), pacing.HUGE_RANKS + wire.MAX_PROCESSES
    job = new_job(server).write(FOUR_RANKS).start(monitored=False, SIZE=size)
    until_relayed(job)
    store = cleanup(Store(f"sqlite:///{server.home}/stallwatch.db"))

    def intervals_s(connection):
        [attempt] = runs.attempts_of(connection, store.run(job.name).key)
        ranks = load_snapshot(connection, attempt, []).ranks
        return [rank.status.interval_s for rank in ranks if rank.status]

    with contextlib.ExitStack() as crowd:
        for first in range(0, size, wire.MAX_PROCESSES):
            host = crowd.enter_context(agent(server)).connection
            for rank in range(first, first + wire.MAX_PROCESSES):
                host.send(wire.encode(hello("crowd", rank, size)))
            for _ in range(wire.MAX_PROCESSES):
                assert isinstance(wire.decode_from_server(host.recv(60)), wire.Welcome)
        job.until(lambda: store.read(intervals_s) == [pacing.LONGEST_INTERVAL_S] * RANKS)
        for _ in range(2):
            until_each_rank_goes_on(job)
            assert server.run(job.name)["state"] == "running"
    job.until(lambda: store.read(intervals_s) == [1] * RANKS)


def test_it_reads_the_gpus_and_a_rank_takes_over_from_it(job, tmp_path):
    driver = install_driver(tmp_path / "nvml", system_program("cc", package="gcc"), gpus=2)
    job.write(FOUR_RANKS).start(monitored=False, **driver)
    relay = until_relayed(job)

    def until_read(power_w):
        set_gpu(1, tmp_path / "nvml", power_mw=(1000 * power_w, 700_000))
        path = f"/api/ui/runs/{job.name}/series/gpu"

        def lines():
            columns = job.server.get(path, column="power_w", only=uuid_of(1))["columns"]
            return columns["power_w"]["lines"] if columns else []  # none before the first reading

        job.until(lambda: any(power_w in line["high"] for line in lines()))

    job.until(lambda: any("libnvidia-ml" in part.path for part in relay.memory_maps()))
    until_read(300)
    relay.suspend()
    until_read(400)


def test_a_hang_is_named_through_it(job):
    job.write("""
        import os, threading
        from support.training import *

        def stick_if_told(gradient):
            if RANK == 1 and os.path.exists("stick"):
                threading.Event().wait()  # <- here

        model, optimizer = distribute(Model(0.02, 0.02))
        while True:
            loss = model(inputs()).sum()
            loss.register_hook(stick_if_told)
            loss.backward()
            optimizer.step()
    """).start(*torchrun(2), flags=["--stall-after", "3"], STALLWATCH_RELAY="on")
    job.until(lambda: job.server.run(job.name).get("steps", 0) > 20)
    job.until(lambda: len(found := connected(job)) == 2 and set(relays(job)) & set(found))
    (job.folder / "stick").touch()
    [hang] = job.until(lambda: [f for f in job.server.alarms(job.name) if f["kind"] == "hang"])
    assert [suspect["rank"] for suspect in hang["suspects"]] == [1]
    assert hang["location"]["line"] == job.marked_line


def test_another_users_process_is_no_relay(monkeypatch):
    address = f"\0stallwatch-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        Channel.to(address).close()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            Channel.to(address)


def test_a_message_arrives_whole_however_it_is_cut(cleanup):
    ours, theirs = (cleanup(Channel(end)) for end in socket.socketpair())
    messages, received = [b"", b"a", os.urandom(3_000_000)], []
    threading.Thread(target=lambda: list(map(ours.send, messages))).start()
    wait_for(lambda: received.append(theirs.next_message()) or len(received) == len(messages))
    assert received == messages
