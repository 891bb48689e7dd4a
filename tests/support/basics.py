import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def wait_for(condition, limit_s=90, explain=lambda: ""):
    """The condition's first true result. The limit is generous: it only ends a failed test."""
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{explain()}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def clean_environment(home, **extra):
    inherited = {k: v for k, v in os.environ.items() if "STALLWATCH_" not in k}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the product anew
    return {
        **inherited,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "STALLWATCH_HOME": str(home),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **{name: str(value) for name, value in extra.items()},
    }


def system_program(*names, package):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    return lacks(f"needs {names[0]}: sudo apt-get install {package}")


def lacks(advice):
    return pytest.fail(advice) if os.environ.get("CI") == "true" else pytest.skip(advice)
