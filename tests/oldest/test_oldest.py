"""Other tests again, beside the oldest versions that a user may already have."""

import os
import re
import subprocess
import sys

import pytest

from support.basics import BIN, ROOT, system_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

TEST_TOOLS = (
    "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "playwright", "pyyaml", "trustme",
)  # fmt: skip


class Environment:
    def __init__(self, folder, python):
        self._folder = folder
        subprocess.run([BIN / "uv", "venv", "-q", "--python", python, folder / "venv"], check=True)
        self.python = folder / "venv/bin/python"

    def install(self, *words):
        command = [BIN / "uv", "pip", "install", "-q", "--python", self.python, *words]
        subprocess.run(command, check=True, cwd=ROOT)

    def run(self, *words, **variables):
        own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        options = {"cwd": ROOT, "env": own | variables, "capture_output": True, "text": True}
        done = subprocess.run([self.python, *words], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def test(self, *words, **variables):
        quiet = ("-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self._folder}/tmp")
        self.run("-m", "pytest", *quiet, *words, **variables)


def from_conda_forge(folder, *words):
    micromamba = system_program("micromamba", package="micromamba, or see mamba.readthedocs.io")
    create = [micromamba, "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *words]
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    return folder


def test_the_server_works_at_the_lowest_versions(tmp_path):
    python = from_conda_forge(tmp_path / "python", "python=3.10") / "bin/python"
    sqlite = from_conda_forge(tmp_path / "sqlite", "--no-deps", "sqlite=3.26") / "lib/libsqlite3.so"
    lowest = Environment(tmp_path, python)
    lowest.install("--resolution", "lowest-direct", ".[postgres]")
    lowest.install(*TEST_TOOLS)
    old_sqlite = {"LD_PRELOAD": str(sqlite)}
    probe = "import fastapi, sqlite3; print(fastapi.__version__, sqlite3.sqlite_version)"
    [bound] = re.findall(r'"fastapi>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert lowest.run("-c", probe, **old_sqlite) == f"{bound}.0 3.26.0\n"
    lowest.test("tests/server/test_smoke.py", **old_sqlite)
    lowest.test("tests/compatibility", "tests/server", "-m", "not slow", **old_sqlite)


def test_the_agent_works_on_the_oldest_torch_that_the_readme_promises(tmp_path):
    [promised] = re.findall(r"PyTorch ([\d.]+) or newer", (ROOT / "README.md").read_text())
    oldest = Environment(tmp_path, sys.executable)
    oldest.install(".[postgres]", f"torch=={promised}.*", "numpy<2", "ipython", *TEST_TOOLS)
    modules = ("anatomy", "learning", "launchers", "run_command")
    # That torch has no scaler for the CPU, and records no collectives of gloo.
    hangs = "chain or GIL or loader or lock"
    oldest.test(
        *(f"tests/agent/test_{module}.py" for module in modules),
        "tests/harmless/test_results.py",
        "tests/end_to_end/test_hangs.py::test_the_culprit_and_its_line_are_named",
        "-k",
        f"not fused and (not culprit or {hangs})",
    )
