"""`--on-hang restart` and `--on-fault`, with real jobs under real launchers."""

import itertools
import json
import os
import re
import select
import socket
import tempfile
import uuid

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from stallwatch._local_server import START_LIMIT_S
from stallwatch._monitor import identity, on_fault
from stallwatch._monitor.verdicts import HANG_EXIT_CODE
from stallwatch._settings import Settings
from support.agents import agent, hello
from support.basics import ROOT, free_port, wait_for
from support.jobs import torchrun

# It needs no torch, and so starts at once.
SMALL_JOB = """
    import ctypes, os, signal, subprocess, sys, threading, time
    import stallwatch

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    stallwatch.init(stall_after=0.5)
    for _ in range(12):
        time.sleep(0.01)
        stallwatch.step()
    with stallwatch.phase("forward", stall_after=1):
        {fault}
"""
RECORD = "cat >> faults"


def faults_of(job):
    path = job.folder / "faults"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_torchrun_restarts_two_nodes_one_of_which_is_suspended(new_job, server, page):
    script = """
        import os, signal
        from support.training import *

        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        is_first = not os.path.exists("started")
        open("started", "w").close()
        model, optimizer = distribute(Model(0.005))
        for step in range(100):
            if is_first and step == 12 and RANK == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            train(model, optimizer)
        leave()
    """
    nodes = [new_job(server), new_job(server)]
    place = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    for node in nodes:
        node.name = nodes[0].name
        node.write(script).start(
            *torchrun(1, *place, "--local-addr=127.0.0.1", "--max-restarts=1"),
            flags=["--on-hang=restart", "--stall-after=2", "--on-fault", RECORD],
            TMPDIR=node.folder,
        )
    for node in nodes:
        node.wait(0)
    run = nodes[0].until_state("finished")
    [hang] = server.alarms(run["name"])
    assert (hang["kind"], hang["closed_as"]) == ("hang", "killed")
    told = [fault["id"] for node in nodes for fault in faults_of(node)]
    assert told == [hang["id"]]  # the two share a machine
    assert "torchrun will start them again (restart 1 of 1)" in nodes[0].stderr + nodes[1].stderr

    page.goto(f"{server.url}/runs/{run['id']}")
    expect(page.locator("#restarts [data-label=Fault]")).to_have_text([hang["title"]])
    expect(page.locator("[data-label='Fault to next step']")).to_have_text(re.compile(r"^\d"))


def test_it_says_when_nothing_restarts_and_runs_the_command_first(job, server):
    job.write(SMALL_JOB.format(fault="print(os.getpid(), flush=True); threading.Event().wait()"))
    command = f"sleep 1; kill -0 $(cat out) && {RECORD}; exit 3"
    job.start(flags=["--on-hang=restart", "--on-fault", command]).wait(HANG_EXIT_CODE)
    job.until_state("failed")
    [hang], [told] = server.alarms(job.name), faults_of(job)
    assert (told["id"], told["kind"]) == (hang["id"], "hang")
    assert told["guilty_hosts"] == [told["this_host"]] == [hang["suspects"][0]["host"]]
    assert "neither torchrun nor Slurm is set to start these again" in job.stderr
    assert "Nothing will restart them" in job.stderr
    assert "the --on-fault command failed with exit code 3" in job.stderr


def test_a_frozen_rank_and_its_children_end_without_stallwatch_run(job, server):
    freeze = "subprocess.Popen(['sleep', '600']); ctypes.PyDLL(None).sleep(600)"
    job.write(SMALL_JOB.format(fault=freeze))
    job.start(monitored=False, STALLWATCH_ON_HANG="restart", STALLWATCH_ON_FAULT=RECORD).wait(-9)
    job.until(lambda: not job.processes())
    assert [f["cause"] for f in (*server.alarms(job.name), *faults_of(job))] == ["frozen"] * 2


def test_a_script_that_starts_the_ranks_again_ends_as_they_do(job, server):
    job.write(SMALL_JOB.format(fault="os.path.exists('mended') or threading.Event().wait()"))
    retry = 'python "$0" || { touch mended; python "$0"; }'
    job.start("sh", "-c", retry, flags=["--on-hang=restart"]).wait(0)
    job.until_state("finished")
    assert [finding["kind"] for finding in server.alarms(job.name)] == ["hang"]


@pytest.mark.parametrize("under_run", [True, False])
def test_a_crash_reaches_the_command_once_and_as_data(job, server, under_run):
    message = "$(touch harmed) `touch harmed`; touch harmed"
    job.write(SMALL_JOB.format(fault=f"raise ValueError({message!r})"))
    both = 'RANK=0 python "$0" & RANK=1 python "$0"; wait; exit 1'
    variables = {"WORLD_SIZE": 2, "STALLWATCH_RUN_ID": job.name, "STALLWATCH_ON_FAULT": RECORD}
    job.start("sh", "-c", both, monitored=under_run, **variables).wait(1)
    if not under_run:  # the witnesses outlive their ranks for this
        job.until(lambda: not job.processes())
    [told] = faults_of(job)
    assert (told["kind"], told["run_id"]) == ("crash", job.name)
    assert message in told["title"]
    assert not (job.folder / "harmed").exists()


def crashed(server, run_id, **identity):
    greeting = hello(run_id, **identity)
    with agent(server, greeting) as rank:
        rank.ask(wire.Batch(1, ending=wire.Ending(error=wire.Error("ValueError", "x" * 60_000))))
    wait_for(lambda: server.alarms(run_id))
    return greeting


def test_a_slow_command_is_ended_with_its_children(server, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(on_fault, "COMMAND_LIMIT_S", 1.0)
    greeting = crashed(server, "slow-command")
    settings = Settings(server=server.url, on_fault="sleep 600 & echo $! > pid; wait")
    on_fault.FaultCommand(settings, lambda: greeting, str(tmp_path)).see_out(has_failed=True)
    assert "command was ended, since it took over 1 s" in capfd.readouterr().err

    def is_gone():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone)


def test_faults_go_only_to_the_job_that_had_them(server):
    def told(greeting):
        with agent(server) as asker:
            return len(asker.ask(wire.FaultQuery(greeting)).faults)

    first = crashed(server, "requeued", project="ours")
    later = hello("requeued", role="launcher", project="ours")
    with agent(server, later):
        assert (told(first), told(later)) == (1, 0)
    assert told(hello("requeued", process_id=first.process_id, project="theirs")) == 0


def test_a_lost_gpu_is_a_fault_of_its_host(server):
    greeting = hello("lost-gpu", host="node-3")
    facts, gpus = wire.Facts(gpu_uuids=["GPU-a"]), [wire.Gpu("GPU-a", 0, lost=True)]
    with agent(server, greeting) as rank:
        wait_for(lambda: rank.ask(wire.Batch(1, facts=facts, gpus=gpus)).faults)
    with agent(server) as asker:
        [fault] = asker.ask(wire.FaultQuery(greeting)).faults
    told = json.loads(fault.json)
    assert (told["kind"], told["guilty_hosts"]) == ("hardware", ["node-3"])


def test_a_restarted_rank_that_takes_an_empty_seat_is_not_ended(server):
    stuck = wire.Status(20, "backward", 100, 60, 60, 60, backwards=20, stall_after_s=1)
    threads = [wire.Thread("MainThread", [wire.Frame("train.py", 7, "main")], "training")]
    times_s = itertools.count(0.01, 0.01)

    def hears_of_hang(rank):
        stall = wire.Stall(20, 100, threads)
        return rank.ask(wire.Batch(next(times_s), status=stuck, stall=stall)).hang

    with agent(server, hello("empty-seat", 0, 2)) as old:
        wait_for(lambda: hears_of_hang(old))
        with agent(server, hello("empty-seat", 1, 2)) as new:
            assert not new.ask(wire.Batch(0)).hang
            assert hears_of_hang(old)


def test_the_local_server_outlives_the_rank_that_started_it(new_job):
    job = new_job().write(SMALL_JOB.format(fault="threading.Event().wait()"))
    job.start(monitored=False, STALLWATCH_ON_HANG="restart").wait(HANG_EXIT_CODE)
    url = re.search(r"watch this run at (\S+)/runs/", job.stderr)[1]
    [run] = httpx.get(f"{url}/api/v1/runs", trust_env=False).json()["runs"]
    assert run["name"] == job.name


def test_a_local_server_that_dies_at_once_is_not_waited_for(new_job, monkeypatch):
    job = new_job().start("true", STALLWATCH_WEBHOOK="no address")
    monkeypatch.setattr(job, "limit_s", START_LIMIT_S - 10)
    assert "it did not start; see" in job.wait().stderr


def test_a_role_that_restarts_beside_another_is_watched_and_ends_well(new_job, server):
    trainer, rollout = new_job(server), new_job(server)
    rollout.name = trainer.name
    run_id = f"--run-id={trainer.name}"
    rollout.write("""
        import os, time, stallwatch
        stallwatch.init()
        while not os.path.exists("enough"):
            time.sleep(0.05)
            stallwatch.step()
    """).start(flags=[run_id, "--role=rollout"])
    rollout.until(lambda: server.run(rollout.name).get("steps"))
    trainer.write(SMALL_JOB.format(fault="os.path.exists('mended') or threading.Event().wait()"))
    thrice = 'python "$0" || python "$0" || { touch mended; python "$0"; }'
    trainer.start("sh", "-c", thrice, flags=[run_id, "--role=trainer", "--on-hang=restart"]).wait(0)
    rollout.until(lambda: [f["state"] for f in server.alarms(rollout.name)] == ["resolved"] * 2)
    (rollout.folder / "enough").touch()
    rollout.wait(0).until_state("finished")
    assert [finding["kind"] for finding in server.alarms(rollout.name)] == ["hang"] * 2


@pytest.mark.parametrize(
    ("options", "is_one_run"),
    [
        (["--rdzv-endpoint", "node{0}:29500", "--rdzv_id={0}"], True),
        (["--master_addr=10.0.0.{0}", "--main_process_port", "{0}"], True),
        (["-c", "torchrun --rdzv-endpoint node{0}:29500 train.py"], True),
        (["--rdzv-endpoint", "node:29500", "--lr", "{0}"], False),
        (["--clip", "{0}"], False),
        (["--use-ip", "--seed={0}"], False),
    ],
)
def test_a_requeue_on_other_hosts_continues_the_run(monkeypatch, options, is_one_run):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
    monkeypatch.setattr(os, "environ", step)
    ids = {identity.scheduler_run_id([word.format(n) for word in options]) for n in (1, 2)}
    assert (len(ids) == 1) == is_one_run


def test_the_recipe_excludes_a_node_once_its_gpu_fault_turns_fatal(server, tmp_path, monkeypatch):
    manual = (ROOT / "docs/how-to/restart-a-failed-job.md").read_text()
    (tmp_path / "on-fault.sh").write_text(re.search(r"(?s)(#!/bin/sh\n.*?)```", manual)[1])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMD_NODENAME", "node")
    greeting, facts = hello("worse-xid"), wire.Facts(gpu_uuids=["GPU-w"])
    settings = Settings(server=server.url, on_fault="tee -a faults | sh on-fault.sh")
    command = on_fault.FaultCommand(settings, lambda: greeting, str(tmp_path))
    times_s, told = itertools.count(0.01, 0.01), tmp_path / "faults"
    told.touch()

    def faults_after(xids):
        ack = rank.ask(
            wire.Batch(next(times_s), facts=facts, gpus=[wire.Gpu("GPU-w", 0, xids=xids)])
        )
        command.take(ack.faults, None)
        command.see_out(has_failed=False)
        return told.read_text().count("\n")

    with agent(server, greeting) as rank:
        wait_for(lambda: faults_after([63]) == 1)
        assert not (tmp_path / "excluded-7").exists()
        wait_for(lambda: faults_after([63, 79]) == 2)
    first, second = map(json.loads, told.read_text().splitlines())
    assert (first["id"], first["severity"], second["severity"]) == (
        second["id"],
        "warning",
        "critical",
    )
    assert (tmp_path / "excluded-7").read_text() == "node\n"


@pytest.mark.parametrize(("faults", "has_failed"), [(0, False), (1, False), (0, True)])
def test_a_silent_server_does_not_hold_the_exit(monkeypatch, faults, has_failed):
    monkeypatch.setattr(on_fault, "VERDICT_LIMIT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = Settings(server=f"http://127.0.0.1:{silent.getsockname()[1]}", on_fault="true")
        command = on_fault.FaultCommand(settings, lambda: hello("silent"))
        command.take(faults, None)
        command.see_out(has_failed)
        assert bool(select.select([silent], [], [], 0)[0]) <= bool(faults or has_failed)
        assert not command._has_warned  # which it does when a question has timed out


@pytest.mark.parametrize("under_run", [True, False])
def test_a_job_that_the_command_submits_is_monitored(job, server, under_run):
    job.write(SMALL_JOB.format(fault="raise ValueError"))
    (job.folder / "next.py").write_text("import stallwatch; stallwatch.init(); stallwatch.step()")
    command = f"STALLWATCH_ON_FAULT= STALLWATCH_NAME={job.name}-next python next.py"
    job.start(monitored=under_run, STALLWATCH_ON_FAULT=command).wait(1)
    job.until(lambda: server.run(f"{job.name}-next").get("state") == "finished")


def test_a_crash_that_finish_follows_reaches_the_command(job):
    job.write("""
        import stallwatch
        from stallwatch._monitor import lifecycle

        stallwatch.init()
        stallwatch.step()
        try:  # as around a training function of Ray's
            raise ValueError("bad batch")
        except ValueError as error:
            lifecycle._report_crash(error)
        stallwatch.finish()
    """)
    job.start(monitored=False, STALLWATCH_ON_FAULT=RECORD).wait()
    job.until(lambda: not job.processes())
    assert [fault["kind"] for fault in faults_of(job)] == ["crash"]


def test_a_hang_waits_for_a_command_that_is_queued_behind_another(tmp_path, monkeypatch):
    monkeypatch.setattr(on_fault, "ANSWER_LIMIT_S", 0.5)
    earlier, hang = (wire.Fault(uuid.uuid4().hex, name) for name in (b"earlier", b"hang"))
    command = on_fault.FaultCommand(Settings(on_fault=f"sleep 1; {RECORD}"), None, str(tmp_path))
    monkeypatch.setattr(command, "_ask", lambda: wire.Faults([earlier, hang]))
    command.take(2, hang.finding_id)
    wait_for(on_fault._record_of(earlier.finding_id).exists)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # as in a job that sets TMPDIR
    on_fault.await_command(hang.finding_id)
    assert (tmp_path / "faults").read_text() == "earlier\nhang\n"


def test_a_user_with_no_home_folder_is_monitored(job):
    job.write(SMALL_JOB.format(fault="pass"))
    job.start(STALLWATCH_HOME="~nobody-of-this-name/stallwatch").wait(0).until_state("finished")
