"""Ray with no way out.

Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless its
HOME holds a ray_bootstrap_config.yaml. So it gets one, and a network with nothing but loopback.
The server runs in that network too, and the tests reach it through a Unix socket.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from support.basics import ROOT, clean_environment, lacks, system_program
from support.door import ServerInside
from support.jobs import Job

ADDRESS = "127.0.0.1:6379"


class RayLab:
    def __init__(self):
        unshare, self._nsenter = (
            system_program(name, package="util-linux") for name in ("unshare", "nsenter")
        )
        ip = system_program("ip", "/usr/sbin/ip", package="iproute2")
        self._isolate = [unshare, "--map-root-user", "--net"]
        if subprocess.run([*self._isolate, "true"], check=False).returncode:
            lacks("needs the right to make user and network namespaces")
        self.folder = Path(tempfile.mkdtemp(prefix="lab"))  # short, for the paths of sockets
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        (self.folder / ".ray").mkdir()
        (self.folder / ".ray" / "auth_token").write_text(
            secrets.token_hex()
        )  # `ray start` needs one
        self.variables = {
            "HOME": self.folder,
            "RAY_TMPDIR": self.folder,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_worker_niceness": 0,  # or any other test starves them
            "RAY_memory_monitor_refresh_ms": 0,  # the memory of other tests is none of its business
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": 100 * 2**20,
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.2,
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": 600,
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": 0,  # one process fewer to import torch
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": ROOT / "tests",
        }
        self._holder = subprocess.Popen(
            [*self._isolate, "sh", "-c", f"{ip} link set lo up && echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self._network = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        assert self._network != os.readlink("/proc/self/ns/net")
        self._started = []
        self.server = ServerInside(self)

    def inside(self, *command):
        enter = [self._nsenter, f"--target={self._holder.pid}", "--user", "--net"]
        return [*enter, "--preserve-credentials", *map(str, command)]

    def spawn(self, *command):
        environment = clean_environment(self.folder / "stallwatch", **self.variables)
        process = subprocess.Popen(self.inside(*command), env=environment, start_new_session=True)
        self._started.append(process)
        return process

    def start_cluster(self):
        """It knows nothing of Stallwatch, and its workers inherit nothing from a driver."""
        options = ["--num-cpus=4", "--include-dashboard=false", "--node-ip-address=127.0.0.1"]
        assert self.spawn("ray", "start", "--head", "--disable-usage-stats", *options).wait() == 0

    def close(self):
        try:
            self.server.close()
        finally:
            # Ray's workers overwrite their environments, so only the network tells which are ours.
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                        process.kill()
            self._holder.communicate()
            for process in self._started:
                process.wait()
            shutil.rmtree(self.folder, ignore_errors=True)


class RayJob(Job):
    limit_s = 450  # Ray starts its processes one after another, and most import torch

    def __init__(self, folder, lab):
        super().__init__(folder, lab.server)
        self._lab = lab

    def start(self, *command, monitored=True, flags=(), **variables):
        run = ["stallwatch", "run", *flags, "--"] if monitored else []
        command = self._lab.inside(*run, *(command or ["python"]))
        return super().start(*command, monitored=False, **{**self._lab.variables, **variables})
