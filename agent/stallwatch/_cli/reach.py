"""Notices a job in which no rank reports, and finds out what keeps the agent from them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
from typing import Any

import psutil

from stallwatch._core import wire
from stallwatch._core.unreached import describe, in_the_end
from stallwatch._guard import note, start_thread
from stallwatch._monitor import roll_call
from stallwatch._monitor.switches import UNDER_RUN

PATIENCE_S = 25.0
LOOK_INTERVAL_S = 2.0
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# Programs whose work goes on out of sight. The first reason that applies wins.
_DOORS = {
    "nodes": ("srun", "salloc", "mpirun", "mpiexec", "prterun", "orterun", "pdsh"),
    "container": ("docker", "docker-compose", "podman", "nerdctl", "kubectl"),
    "remote": ("ssh", "sbatch", "qsub", "bsub"),
}
_RUNS_A_CONTAINER = {"run", "exec", "start", "up"}  # and does not pull or build one
_COPIERS = ("rsync", "scp", "sftp", "git")  # their ssh runs no job


def _door_among(processes: list[dict[str, Any]]) -> wire.Unreached | None:
    copiers = {each["pid"] for each in processes if each["name"] in _COPIERS}
    for reason, programs in _DOORS.items():
        for each in processes:
            program = each["name"].partition(".")[0]  # as in pdsh.bin and mpiexec.hydra
            runs = reason != "container" or _RUNS_A_CONTAINER.intersection(each["cmdline"] or ())
            if program in programs and runs and each["ppid"] not in copiers:
                return wire.Unreached(reason, program)
    return None


class Reach:
    """Made before the job starts, so that no answer is missed."""

    def __init__(self, launcher_id: str, has_server: bool) -> None:
        self.has_ranks = False
        self._may_have_ranks_elsewhere = has_server  # until it says otherwise
        self._armed: set[int] = set()
        self._told: wire.Unreached | None = None
        self._reasons_told: set[str] = set()
        self._looked_at_s = PATIENCE_S - LOOK_INTERVAL_S
        self._suspected: wire.Unreached | None = None
        self._answers = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            self._answers.bind(roll_call.address(launcher_id))
        except OSError:
            self.has_ranks = True  # for all that can be known
        else:
            start_thread("roll call", self._listen)

    def _listen(self) -> None:
        while not self.has_ranks:
            self._answers.recv(1, socket.MSG_PEEK)
            self._take_answers()

    def _take_answers(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                word, _, pid = self._answers.recv(64, socket.MSG_DONTWAIT).partition(b" ")
                if word == roll_call.REPORTS:
                    self.has_ranks = True
                elif pid.isdigit():
                    self._armed.add(int(pid))

    def take(self, ack: wire.Ack) -> None:
        """The server also knows of ranks on other nodes."""
        if ack.has_ranks:
            self.has_ranks = True
        elif ack.has_ranks is not None:
            self._may_have_ranks_elsewhere = False

    def look(self, job_pid: int, age_s: float) -> wire.Facts | None:
        """What the server is to know, if that has changed."""
        if self.has_ranks:
            if self._told is None:
                return None
            note("the job's ranks report now")
            return self._tell(None, has_ended=False)
        if age_s - self._looked_at_s < LOOK_INTERVAL_S:
            return None
        self._looked_at_s = age_s
        # Seen twice: a Python that has only just started has not answered yet.
        before, self._suspected = self._suspected, self._obstacle(job_pid)
        reasons = [each and each.reason for each in (before, self._suspected, self._told)]
        if reasons[0] == reasons[1] != reasons[2]:
            return self._tell(self._suspected, has_ended=False)
        return None

    def conclude(self) -> None:
        """For a job that has ended well."""
        self._take_answers()
        if not (self.has_ranks or self._may_have_ranks_elsewhere):
            self._tell(in_the_end(self._told), has_ended=True)

    def _tell(self, unreached: wire.Unreached | None, has_ended: bool) -> wire.Facts:
        self._told = unreached
        if unreached is not None and unreached.reason not in self._reasons_told:
            self._reasons_told.add(unreached.reason)
            title, advice = describe(unreached, has_ended)
            note(f"{title[0].lower()}{title[1:]}. {advice}")
        return wire.Facts(unreached=unreached)

    def _obstacle(self, job_pid: int) -> wire.Unreached | None:
        """None while a Python with the agent is at work: it may be preparing its data."""
        try:
            job = psutil.Process(job_pid)
            tree = [job, *job.children(recursive=True)]
            seen = [each.as_dict(["pid", "ppid", "name", "exe", "cmdline"]) for each in tree]
        except psutil.Error:
            return self._suspected
        if door := _door_among(seen):
            return None if door.reason == "nodes" and self._may_have_ranks_elsewhere else door
        if any(each["pid"] in self._armed for each in seen):
            return None
        pythons = [e for e in seen if _PYTHON.fullmatch(os.path.basename(e["exe"] or e["name"]))]
        if not pythons:
            return wire.Unreached("no_python", wire.clip(seen[-1]["name"]))
        python, reason = pythons[-1], "interpreter"  # the last, as `conda run` is a Python too
        program = (python["cmdline"] or [python["name"]])[0]  # `exe` would skip a virtual one
        with contextlib.suppress(psutil.Error):
            variables = psutil.Process(python["pid"]).environ()
            program = shutil.which(program, path=variables.get("PATH", "")) or program
            if UNDER_RUN not in variables:
                reason = "variables"
        return wire.Unreached(reason, wire.clip(program))
