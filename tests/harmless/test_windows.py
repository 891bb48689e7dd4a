"""A script or a launch command that names Stallwatch still runs on Windows, as played here."""

import subprocess
import sys

import pytest

from support.basics import clean_environment

AS_ON_WINDOWS = """
import contextlib, os, signal, subprocess, sys
sys.platform = "win32"
for module in ("fcntl", "termios", "resource", "pwd", "grp", "psutil", "uvloop"):
    sys.modules[module] = None
for name in ("fork", "register_at_fork", "getuid", "uname", "killpg", "pipe2"):
    delattr(os, name)
for name in ("SIGURG", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGKILL", "SIGBUS"):
    delattr(signal, name)
"""
SCRIPT = """
import stallwatch
stallwatch.init(name="shared")

@stallwatch.phase("eval")
def evaluate():
    return 7

with stallwatch.phase("data", stall_after=5):
    stallwatch.log(loss=evaluate())
stallwatch.step()
stallwatch.finish()
print(evaluate())
"""
COMMAND = "from stallwatch._cli.main import main; sys.exit(main())"


def on_windows(source, *words, **variables):
    command = [sys.executable, "-c", AS_ON_WINDOWS + source, *words]
    done = subprocess.run(command, env=clean_environment("", **variables), capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("is_disabled", [0, 1])
def test_every_function_is_harmless(is_disabled):
    code, out, error = on_windows(SCRIPT, STALLWATCH_DISABLED=is_disabled)
    assert (code, out) == (0, "7\n")
    assert error.count("\n") == error.count("needs Linux") == 1 - is_disabled


def test_run_starts_the_job_and_other_commands_say_why_not():
    code, _, error = on_windows(COMMAND, "run", "--name", "x", "--", "sh", "-c", "exit 3")
    assert (code, "this job is not monitored" in error) == (3, True)
    assert on_windows(COMMAND, "serve") == (
        1,
        "",
        "stallwatch: Stallwatch needs Linux, or WSL on Windows\n",
    )
