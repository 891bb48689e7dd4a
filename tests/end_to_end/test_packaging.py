import json
import subprocess
import sys

import pytest

from support.basics import ROOT


def install(folder, requirement, *options):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    pinned = ["--constraint", ROOT / "constraints.txt"]
    subprocess.run(
        [*pip, "install", "-q", "--no-compile", *pinned, *options, requirement], check=True
    )
    return {
        item["name"]
        for item in json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
    }


@pytest.fixture
def repository(tmp_path):
    """The working tree as a git repository of its own."""
    git = ["git", f"--git-dir={tmp_path / 'copy.git'}", "-c", "user.name=t", "-c", "user.email=t@t"]
    subprocess.run([*git, "init", "-q", "--bare"], check=True)
    for command in (["add", "-A"], ["commit", "-q", "-m", "copy"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *command], check=True, cwd=ROOT)
    return tmp_path / "copy.git"


def test_the_wheel_built_from_a_git_url_serves_the_dashboard(tmp_path, repository, new_server):
    assert "torch" not in install(tmp_path / "venv", f"git+file://{repository}")
    server = new_server(program=tmp_path / "venv/bin/stallwatch")
    for path in ("/", "/runs/any", "/static/main.js", "/static/plotly.min.js", "/api/v1/runs"):
        assert server.http.get(path).status_code == 200, path
    assert list(tmp_path.glob("venv/lib/*/site-packages/stallwatch/_boot/sitecustomize.py"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/stallwatch.pth"))


def test_the_agent_alone_has_six_dependencies_and_needs_no_server(tmp_path, new_job):
    installed = install(tmp_path / "venv", ROOT / "agent")
    needed = {"charset-normalizer", "msgspec", "nvidia-ml-py", "psutil", "py-spy", "websockets"}
    assert installed == {"stallwatch-agent", *needed}
    program = tmp_path / "venv/bin/stallwatch"
    refused = new_job().start(program, "serve", monitored=False).wait(1)
    assert "needs the full package" in refused.stderr
    alone = new_job().start(program, "run", "--", "true", monitored=False).wait()
    assert "no server is named" in alone.stderr
    probe = "import sys; print('stallwatch' in sys.modules)"
    isolated = (program, "run", "--", program.with_name("python"), "-I", "-c", probe)
    assert new_job().start(*isolated, monitored=False).wait().stdout == "True\n"
    stuck = new_job().write("import threading; print(flush=True); threading.Event().wait()")
    stuck.start(monitored=False).until(lambda: stuck.stdout)
    attached = new_job().start(program, "attach", str(stuck.process.pid), monitored=False, PATH="")
    assert attached.wait().stdout.startswith("Rank 0 is stuck")
