"""The manual's recipes, under real Slurm, Open MPI and DeepSpeed, on hosts of their own."""

import contextlib
import re

import pytest

from support.basics import ROOT
from support.cluster import Cluster, ClusterJob
from support.manual import examples

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(600)]

GUIDE = "how-to/use-slurm-or-several-nodes.md"
# They never meet, so only the launcher's variables can make them one run.
APART = """
    import os, stallwatch
    for _ in range(3):
        stallwatch.step()
    stallwatch.log(node=int(os.uname().nodename[-1]))
    stallwatch.step()
"""
TOGETHER = """
    import ctypes, os, stallwatch
    from support.training import *
    model, optimizer = distribute(Model(0.01))
    for step in range(20):
        stallwatch.log(node=int(os.uname().nodename[-1]))
        train(model, optimizer)
        if step == 15 and os.uname().nodename == os.environ.get("FREEZES"):
            ctypes.PyDLL(None).pause()
    leave()
"""


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster()) as running:
        yield running


@pytest.fixture
def job(cluster, cleanup):
    return cleanup(ClusterJob(cluster))


def scaled_down(recipe):
    for real, small in [
        ("--nodes=4", "--nodes=2"),
        (" --gpus-per-node=8", ""),
        ("--nproc-per-node 8", "--nproc-per-node 1"),
        ("--ntasks-per-node=8", "--ntasks-per-node=1"),
    ]:
        recipe = recipe.replace(real, small)
    return recipe


def assert_one_run_on_two_nodes(job):
    run = job.until_state("finished")
    assert (len(job.server.runs(job.name)), run["world_size"]) == (1, 2)
    nodes = [set(job.server.logged(job.name, "node", rank).values()) for rank in (0, 1)]
    assert sorted(map(sorted, nodes)) == [[1], [2]]
    assert set(re.findall(r"/runs/(\w+)", job.stderr)) == {run["id"]}
    assert not job.server.alarms(job.name)
    assert not re.search("not monitored|was monitored|cannot follow", job.stderr)


def test_the_slurm_recipe_is_one_run(job):
    [recipe] = examples(GUIDE, "Submit a Slurm job", "sh")
    job.write(TOGETHER).shell(scaled_down(recipe), STALLWATCH_SERVER="", STALLWATCH_TOKEN="").wait()
    assert_one_run_on_two_nodes(job)


def test_a_frozen_rank_requeues_the_job_away_from_its_node(job):
    recipe, on_fault, _ = examples(
        "how-to/restart-a-failed-job.md", "Requeue under Slurm, away from the guilty host", "sh"
    )
    (job.folder / "on-fault.sh").write_text(on_fault)
    (job.folder / "on-fault.sh").chmod(0o755)
    job.write(TOGETHER).shell(scaled_down(recipe), FREEZES="node1", STALLWATCH_STALL_AFTER=2)
    hang = job.until_alarm()
    assert (hang["cause"], [one["host"] for one in hang["suspects"]]) == ("frozen", ["node1"])
    job.until_state("finished")
    assert len(job.server.runs(job.name)) == 1
    last_steps = {(row["attempt"], row["rank"]): row["step"] for row in job.server.steps(job.name)}
    assert (last_steps[1, 0], last_steps[1, 1]) == (20, 20)
    assert (job.folder / f"excluded-{job.slurm_id}").read_text() == "node1\n"


def test_scancels_signal_runs_each_ranks_handler_once(job, cluster):
    [recipe] = examples(GUIDE, "Save a checkpoint before the time limit", "sh")
    job.write("""
        import os, signal, time, stallwatch
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"saved\\n"))
        signal.signal(signal.SIGUSR2, lambda *_: exit())
        stallwatch.log(node=int(os.uname().nodename[-1]))
        stallwatch.step()
        os.write(1, b"up\\n")
        while True:
            time.sleep(0.01)
    """).shell(scaled_down(recipe))
    job.until(lambda: job.stderr.count("up\n") == job.stderr.count("watch this run") == 2)
    for times in (1, 2, 3):
        cluster.run("scancel", "--signal=USR1", job.slurm_id)
        job.until(lambda times=times: job.stderr.count("saved") >= 2 * times)
    cluster.run("scancel", "--signal=USR2", job.slurm_id)
    assert job.wait().stderr.count("saved") == 6
    assert_one_run_on_two_nodes(job)


@pytest.mark.parametrize("way", [0, 1], ids=["in front", "behind"])
@pytest.mark.parametrize("header", ["", "#!/bin/bash\n#SBATCH --nodes=2\n"], ids=["ssh", "slurm"])
def test_all_nodes_of_an_mpi_job_get_one_run_id(job, way, header):
    recipe = examples(GUIDE, "Use Open MPI", "sh")[way]
    job.write(APART).shell(header + recipe).wait()
    assert_one_run_on_two_nodes(job)


def test_two_mpi_jobs_in_a_row_are_two_runs(job):
    job.write(APART).shell(2 * examples(GUIDE, "Use Open MPI", "sh")[1]).wait()
    assert [run["world_size"] for run in job.server.runs(job.name)] == [2, 2]


def test_in_front_of_srun_the_ranks_report_to_a_named_server(job):
    job.write(APART).shell("stallwatch run -- srun --nodes=2 python train.py").wait()
    assert_one_run_on_two_nodes(job)


@pytest.mark.parametrize("launcher", ["srun --nodes=2 --ntasks=4", "mpirun -H node1:2,node2:2"])
def test_with_no_server_named_each_other_node_says_what_to_do(job, launcher):
    script = f"stallwatch run -- {launcher} python train.py && stallwatch serve --stop"
    job.write(APART).shell(script, STALLWATCH_SERVER="").wait()
    for node in ("node1", "node2"):
        assert (
            f"ranks on {node} are not monitored: no server is named, and only login" in job.stderr
        )
    assert len(list(job.folder.glob("home/spool/*/*/"))) == 4


def test_a_node_that_cannot_reach_the_server_says_so(job, cluster):
    only_here = f"localhost:{cluster.server.port}"
    job.write(APART).shell(f"stallwatch run --server {only_here} -- srun python train.py").wait()
    assert job.stderr.count(f"cannot report to http://{only_here} (connection refused)") == 1


def test_deepspeed_takes_the_agent_to_other_nodes_and_keeps_the_token_to_itself(job, cluster):
    [recipe] = examples("how-to/use-deepspeed.md", "Monitor several nodes", "sh")
    example = (ROOT / "examples/with_deepspeed.py").read_text()
    job.write(example + "import os, stallwatch\nstallwatch.log(node=int(os.uname()[1][-1]))\n")
    job.shell(recipe).wait()
    assert_one_run_on_two_nodes(job)
    assert "pdsh" in job.stdout  # it prints its command line
    assert cluster.token not in job.stdout + job.stderr
    assert not list(job.folder.glob("home/token-*"))


def test_behind_ssh_the_job_says_that_nothing_reports(job):
    job.write("import os, time\nwhile not os.path.exists('enough'): time.sleep(0.1)")
    job.shell('stallwatch run -- ssh node1 "cd $PWD && python train.py"')
    job.until(lambda: "cannot follow ssh to another machine" in job.stderr)
    (job.folder / "enough").touch()
    assert job.wait().stderr.count("cannot follow") == 1
