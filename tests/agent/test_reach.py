"""The agent gets into a job's Pythons, and where it cannot, the job and its page say so."""

import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from stallwatch._core import wire
from support.agents import agent, hello, run_detail
from support.basics import BIN, clean_environment

STEPS = "import stallwatch\nfor _ in range(3): stallwatch.step()"
WAITS = "import os, time\nwhile not os.path.exists('enough'): time.sleep(0.1)"


@pytest.mark.parametrize(
    "command",
    [
        "export PYTHONPATH=$PWD; python train.py",
        "python -I train.py",
        "python -E train.py",
        f"uv run --offline --no-project --python {sys.executable} python -I train.py",
    ],
)
def test_a_python_that_loses_its_path_is_monitored(job, command):
    job.write(STEPS).start("sh", "-c", command).wait()
    assert job.until_state("finished")["steps"] == 3
    assert "monitored" not in job.stderr


def test_a_sites_own_excepthook_does_not_hide_a_crash(job):
    hook = "import sys; sys.excepthook = lambda *error: print('theirs')"
    (job.folder / "sitecustomize.py").write_text(hook)
    job.write(STEPS + "\n1 / 0").start("sh", "-c", "PYTHONPATH=$PWD python train.py").wait(1)
    assert "ZeroDivisionError" in job.until_alarm()["title"]
    assert job.stdout == "theirs\n"


def test_outside_of_run_python_loads_nothing_of_ours():
    probe = "import sys; print([name for name in sys.modules if 'stallwatch' in name])"
    assert (
        subprocess.check_output([sys.executable, "-c", probe], env=clean_environment("")) == b"[]\n"
    )


def test_a_job_in_which_nothing_reports_says_why_and_a_slow_start_says_nothing(
    new_job, server, page, tmp_path
):
    """All at once, since each takes the 25 s of patience."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "docker").symlink_to("/bin/sh")  # a client that stays outside, as the real one does
    waits = "while [ ! -e enough ]; do sleep 0.1; done"
    preparing = new_job(server).write(f"{WAITS}\n{STEPS}").start()
    late = new_job(server).write(STEPS)
    late.start("sh", "-c", f"mkfifo go; {tmp_path}/docker -c 'cat go; true' pull; python train.py")
    lost = {
        "the agent cannot follow docker into a container": (
            tmp_path / "docker",
            "-c",
            waits,
            "run",
        ),
        f"{tmp_path}/bare/bin/python has not loaded the agent": (tmp_path / "bare/bin/python",),
        f"{sys.executable} was started with a cleared environment": ("env", "-i", sys.executable),
    }
    jobs = {why: new_job(server).write(WAITS).start(*command) for why, command in lost.items()}
    for why, job in jobs.items():
        job.until(lambda: f"nothing is monitored so far: {why}. If " in job.stderr)  # noqa: B023
        page.goto(f"{server.url}/runs/{server.run(job.name)['id']}")
        expect(page.get_by_text(f"Nothing is monitored so far: {why}")).to_be_visible()
        (job.folder / "enough").touch()
        assert job.wait().stderr.count(why) == 1
        expect(page.get_by_text(f"Nothing was monitored: {why}")).to_be_visible()
        page.goto(server.url)
        expect(page.get_by_role("row").filter(has_text=job.name)).to_contain_text(why)
        assert not server.alarms(job.name)

    late.until(lambda: "cat runs, and no Python does" in late.stderr)
    (late.folder / "go").write_text("")
    (preparing.folder / "enough").touch()
    for job in (late, preparing):
        run = job.wait().until_state("finished")
        assert run_detail(server, run["id"])["verdict"]["title"] == "Finished"
    assert "monitored" not in preparing.stderr


def test_a_brief_job_without_a_rank_says_so_as_it_ends(job, server):
    job.write("print('preparing')").start().wait().until_state("finished")
    assert "nothing was monitored: no rank reported" in job.stderr
    status = [BIN / "stallwatch", "status", "--server", server.url, job.name]
    shown = subprocess.check_output(status, env=clean_environment(job.folder), text=True)
    assert "Nothing was monitored" in shown


def test_a_reason_from_a_newer_agent_is_still_shown(server):
    run_id = os.urandom(4).hex()
    with agent(server, hello(run_id, role="launcher")) as launcher:
        facts = wire.Facts(unreached=wire.Unreached("teleported", "{x}"))
        assert launcher.ask(wire.Batch(1, 1, facts=facts, seeks_ranks=True)).has_ranks is False
        assert run_detail(server, run_id)["verdict"]["title"].endswith("no rank has reported")
        with agent(server, hello(run_id)):
            assert launcher.ask(wire.Batch(2, 2, seeks_ranks=True)).has_ranks
