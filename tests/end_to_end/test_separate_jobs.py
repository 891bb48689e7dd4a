"""Separate jobs are separate runs, and `--on-hang kill` ends only the job that hangs."""

import os

import pytest

from stallwatch._monitor import identity
from stallwatch._monitor.verdicts import HANG_EXIT_CODE

JOB = """
    import os, threading, time, stallwatch
    stallwatch.init()
    while not os.path.exists("enough"):
        stallwatch.step()
        time.sleep(0.05)
        if os.path.exists("hang"):
            with stallwatch.phase("read", stall_after=2):
                threading.Event().wait()
"""
KILL = ["--on-hang", "kill", "--stall-after", "2"]
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_JOB_GPUS": "0,1"}


def test_twins_in_one_batch_script_are_two_runs_and_only_the_hung_one_is_killed(job, server):
    loop = """
        for twin in a b; do
            mkdir $twin
            (cd $twin; stallwatch run {} -- python ../train.py; echo $? >code) &
        done
        wait
    """.format(" ".join(KILL))
    job.write(JOB).start("sh", "-c", loop, monitored=False, SLURM_JOB_ID=job.name, **BATCH_SCRIPT)
    job.until(lambda: [run["steps"] > 0 for run in server.runs(job.name)] == [True, True])
    (job.folder / "a/hang").touch()
    job.until(lambda: "failed" in [run["state"] for run in server.runs(job.name)])
    (job.folder / "b/enough").touch()
    job.wait()
    codes = [int((job.folder / twin / "code").read_text()) for twin in "ab"]
    assert codes == [HANG_EXIT_CODE, 0]


@pytest.mark.parametrize("under_run", [True, False])
def test_the_open_hang_of_an_earlier_attempt_spares_a_fresh_job(new_job, server, under_run):
    hung, fresh = new_job(server).write(JOB), new_job(server).write(JOB)
    same_run = {"STALLWATCH_RUN_ID": hung.name, "STALLWATCH_NAME": hung.name}
    (hung.folder / "hang").touch()
    hung.start(flags=["--stall-after", "2"], **same_run).until_state("hung")
    fresh.start(monitored=under_run, STALLWATCH_ON_HANG="kill", **same_run)
    hung.until(lambda: server.run(hung.name)["steps"] > 60 or fresh.process.poll() is not None)
    assert server.run(hung.name)["state"] == "running"
    (fresh.folder / "enough").touch()
    assert "Ending the job" not in fresh.wait().stderr


@pytest.mark.parametrize(
    ("first", "second", "is_one_run"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}, False),
        ({"LORA_RANK": "8"}, {"LORA_RANK": "16"}, False),
        (
            {"CUDA_VISIBLE_DEVICES": "0,1", "MASTER_ADDR": "a", "TMPDIR": "/a", "HOSTNAME": "a"},
            {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_JOB_GPUS": "2,3", "SLURM_RESTART_COUNT": "1"},
            True,
        ),
    ],
    ids=["another GPU", "another setting", "a requeue elsewhere"],
)
def test_commands_of_a_batch_script_that_follow_each_other(monkeypatch, first, second, is_one_run):
    def run_id(variables):
        monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", **BATCH_SCRIPT, **variables})
        return identity.scheduler_run_id(["python", "train.py"])

    assert (run_id(first) == run_id(second)) == is_one_run


def test_identical_commands_at_the_same_time_are_two_runs(job, server):
    twice = "for twin in a b; do stallwatch run -- python train.py & done; wait"
    job.write(JOB).start("sh", "-c", twice, monitored=False, SLURM_JOB_ID=job.name, **BATCH_SCRIPT)
    job.until(lambda: [run["steps"] > 0 for run in server.runs(job.name)] == [True, True])


def test_the_hang_stays_open_though_a_handler_turns_the_kill_into_a_clean_exit(job, server):
    (job.folder / "hang").touch()
    job.write("\n    import signal; signal.signal(15, lambda *_: exit(0))" + JOB).start(flags=KILL)
    job.wait(HANG_EXIT_CODE).until_state("failed")
    assert [(f["kind"], f["state"]) for f in server.alarms(job.name)] == [("hang", "open")]
