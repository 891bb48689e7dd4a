"""A job whose token is revoked says so, as does its run, and nothing is lost."""

import pytest
from playwright.sync_api import expect

from support.basics import wait_for
from support.teams import TeamServer, visit

SAID = "No longer monitored: the job's token was revoked"
JOB = """
    import os, time, torch
    model = torch.nn.Linear(2, 1)
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.01), 0
    while not os.path.exists("stop"):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        steps += 1
        time.sleep(0.05)
    print(steps)
"""


@pytest.mark.parametrize("when", ["no restart", "after a restart", "while the server is down"])
def test_a_revoked_token_is_named_by_the_job_and_the_run(
    when, tmp_path, cleanup, new_job, slack, browser
):
    server = cleanup(TeamServer(tmp_path / "server", STALLWATCH_SLACK_WEBHOOK=slack.url))
    job = new_job(server).write(JOB).start(STALLWATCH_TOKEN=server.token("ingest", "cluster"))
    job.until(lambda: server.run(job.name).get("steps"))
    if when != "no restart":
        steps = server.run(job.name)["steps"]
        server.kill()
        job.until(lambda: "keeps trying" in job.stderr)
    if when == "after a restart":
        server.start()
        job.until(lambda: server.run(job.name)["steps"] > steps + 20)
    assert "1 live run goes on unmonitored" in server.command("token", "revoke", "cluster")
    if when == "while the server is down":
        server.start()

    job.until(lambda: "revoked); your job goes on unmonitored" in job.stderr)
    run = job.until_state("no_contact")
    assert run["token_revoked_at"]
    [alert] = map(str, wait_for(lambda: slack.messages))
    assert "token was revoked" in alert
    assert "may be down" not in alert
    if when == "after a restart":
        status = server.command("status")
        assert SAID in status
        assert "stallwatch sync" in status
        with visit(browser, server.url, server.admin) as tab:
            expect(tab.get_by_role("table")).to_contain_text(SAID)
            tab.get_by_role("link", name=job.name).click()
            expect(tab.locator("#verdict")).to_contain_text(SAID)
            expect(tab.locator("#verdict")).not_to_contain_text("network")

    (job.folder / "stop").touch()
    assert job.wait().stderr.count("STALLWATCH_TOKEN") == 1, job.stderr
    fresh = server.token("ingest", "new")
    server.command("sync", job.folder / "home/spool", STALLWATCH_TOKEN=fresh)
    job.until_state("finished")
    assert [row["step"] for row in server.steps(job.name)] == [*range(1, int(job.stdout) + 1)]
    assert not server.alarms(job.name)
    assert SAID not in server.command("status")
