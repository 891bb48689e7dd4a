"""`stallwatch demo`: a real job that goes wrong, under the real monitor."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from stallwatch._cli.main import main as stallwatch
from stallwatch._cli.support import CommandError
from stallwatch_server.commands.client import add_server_argument

_JOB = Path(__file__).parent.parent / "demo" / "train.py"
RANKS = 3
# How long each is healthy, in seconds, and what happens then.
SCENARIOS = {
    "hang": (20, "rank 1 sticks in backward"),
    "restart": (15, "rank 1 sticks in backward, and the job is restarted and finishes"),
    "straggler": (15, "rank 1's data loader slows down, and the others wait for it"),
    "imbalance": (10, "rank 1 starts to hold far more GPU memory than the others"),
    "crash": (15, "rank 1 meets a bad label and takes the others down with it"),
    "healthy": (60, "it finishes with nothing wrong"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scenario",
        nargs="?",
        default="hang",
        choices=SCENARIOS,
        metavar="SCENARIO",
        help=f"{', '.join(SCENARIOS)} (default: hang)",
    )
    add_server_argument(parser)


def main(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise CommandError("the demo trains a real model: pip install torch")
    healthy_s, story = SCENARIOS[arguments.scenario]
    print(
        f"Training on {RANKS} ranks. Open the address below: after about {healthy_s} s, {story}.\n"
        "Without an NVIDIA driver the GPU readings are simulated, and marked so. "
        "Ctrl-C ends the job.",
        flush=True,
    )
    os.environ.setdefault("_STALLWATCH_DEMO_HEALTHY_S", str(healthy_s))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or torchrun prints a banner about it
    flags = ["--name", f"demo: {arguments.scenario}"]
    flags += ["--server", arguments.server] if arguments.server else []
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    if arguments.scenario == "restart":
        flags += ["--on-hang", "restart"]
        torchrun.append("--max-restarts=1")
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Left among the installed packages, the script would count as a library and not as the user's.
    with tempfile.TemporaryDirectory(prefix="stallwatch-demo-") as folder:
        script = shutil.copy(_JOB, folder)
        return stallwatch(["run", *flags, "--", *torchrun, *rendezvous, script, arguments.scenario])
