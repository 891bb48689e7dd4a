"""A job whose terminal is closed, as when an SSH connection drops."""

import os
import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from support.basics import BIN, clean_environment, wait_for
from support.jobs import torchrun
from support.slack import Receiver

SCRIPT = """
    import os, time, stallwatch
    stallwatch.init()
    while not os.path.exists("enough"):
        time.sleep(0.05)
        stallwatch.step()
"""
TITLE = "The job was stopped because its terminal closed (SIGHUP)"
TORCHRUN = shlex.join(torchrun(2, "--standalone", "--local-addr=127.0.0.1"))


def close_terminal(job, command):
    ours, theirs = os.openpty()
    variables = {"STALLWATCH_SERVER": job.server.url, "STALLWATCH_NAME": job.name}
    job.write(SCRIPT)
    (job.folder / "err").touch()
    job.process = subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"],
        env=clean_environment(job.folder, TEST_JOB=job.folder, HISTFILE="", **variables),
        cwd=job.folder,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    os.write(ours, f"{command}\n".encode())
    job.until(lambda: job.server.run(job.name).get("steps"))
    os.close(ours)


def stop_by_closing_terminal(job, command):
    close_terminal(job, command)
    run = job.until_state("stopped")
    job.until_alarm()
    [finding] = job.server.alarms(job.name)
    assert (finding["cause"], finding["title"], finding["suspects"]) == ("hung_up", TITLE, [])
    return run


@pytest.mark.parametrize(
    "command",
    ["python train.py", f"{TORCHRUN} train.py", f"nohup stallwatch run -- {TORCHRUN} train.py &"],
    ids=["python", "torchrun", "nohup"],
)
def test_each_launcher(job, command):
    stop_by_closing_terminal(job, command)


def test_a_job_that_survives_it_is_not_said_to_be_stopped(job):
    close_terminal(job, "stallwatch run -- nohup python train.py")
    job.process.wait()
    (job.folder / "enough").touch()
    job.until_state("finished")
    assert not job.server.alarms(job.name)


def test_the_page_status_and_the_alert_give_the_fix(new_job, new_server, cleanup, page):
    hook = cleanup(Receiver())
    server = new_server(STALLWATCH_WEBHOOK=hook.url, STALLWATCH_WEBHOOK_SECRET="a secret")
    job = new_job(server)
    run = stop_by_closing_terminal(job, "stallwatch run -- python train.py")
    alert = str(wait_for(lambda: hook.messages)[0])
    status = subprocess.check_output(
        [BIN / "stallwatch", "status", "--server", server.url],
        env=clean_environment(job.folder),
        text=True,
    )
    assert all(TITLE in told and "tmux" in told for told in (alert, status))
    page.goto(f"{server.url}/runs/{run['id']}")
    expect(page.locator("#verdict h2")).to_contain_text(TITLE)
    expect(page.locator("#verdict .advice")).to_contain_text("tmux")
