"""`stallwatch run`: start a command with the agent on its path, and report how it ends."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import os
import threading
import time

import psutil

from stallwatch import _local_server as local_server
from stallwatch._cli.job import Job, cannot_start, exit_like
from stallwatch._cli.reach import Reach
from stallwatch._cli.support import CommandError, flag_type
from stallwatch._core import wire
from stallwatch._guard import guarded, note, start_thread
from stallwatch._monitor import handover, identity
from stallwatch._monitor.switches import BOOT_FOLDER, UNDER_RUN, is_disabled
from stallwatch._monitor.verdicts import HANG_EXIT_CODE, Verdicts, end_processes, ended_on_hang
from stallwatch._settings import PARSERS, Settings
from stallwatch._telemetry.claims import fault_runners

SHORT_EXIT_S = 0.3  # the ranks have waited for an absent or slow server already
_FLAGS = {
    "server": ("URL", "where to report (default: the local server, started if need be)"),
    "name": ("NAME", "the run's name (default: the script's)"),
    "project": ("PROJECT", "the project it belongs to"),
    "role": ("ROLE", "these ranks' part in a job that has several, such as trainer or rollout"),
    "run_id": ("ID", "continue this run, or join it from another node"),
    "stall_after": ("SECONDS", "silence in forward or backward that counts as a hang (10)"),
    "on_hang": ("ACTION", "report, kill the job, or restart: end its ranks for a new start"),
    "on_fault": ("COMMAND", "gets each hang, crash or hardware fault as JSON on its stdin"),
    "captures": ("LIST", "none, or those to allow out of stacks,profile,trace,native (all)"),
    "output": ("on|off", "whether the run's page gets what the ranks print (on)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stallwatch run [options] -- COMMAND ..."
    for field, (metavar, text) in _FLAGS.items():
        flag = "--" + field.replace("_", "-")
        parser.add_argument(flag, metavar=metavar, help=text, type=flag_type(PARSERS[field]))
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("name a command, as in: stallwatch run -- python train.py", 2)
    if is_disabled():
        try:
            os.execvp(command[0], command)
        except OSError as error:
            raise cannot_start(command, error) from None
    settings = Settings.read({field: getattr(arguments, field) for field in _FLAGS})
    if settings.run_id is None:
        os.environ[identity.GENERATED_RUN_ID] = "1"
    local = None if settings.server else local_server.find_or_start()
    if local is not None:
        os.environ[handover.LOCAL_SERVER] = f"{local} {local_server.public_url(local)}"
    settings = dataclasses.replace(
        settings,
        server=settings.server or local,
        name=settings.name or identity.name_of(command),
        run_id=settings.run_id or identity.scheduler_run_id(command) or identity.new_id(),
    )
    process_id = identity.new_process_id()
    os.environ[identity.LAUNCHED_AT] = str(round(1000 * time.time()))
    if settings.on_fault:  # tells this node's witnesses to leave the command to us
        fault_runners.take(process_id)
    reach = Reach(process_id, has_server=settings.server is not None)
    job = Job(command, _job_environment(settings, process_id))
    killed = guarded(_follow)(job, reach, settings, process_id)
    job.wait(None)  # whatever went wrong with following it
    return exit_like(HANG_EXIT_CODE if killed else job.return_code)


def _job_environment(settings: Settings, process_id: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [BOOT_FOLDER, os.environ.get("PYTHONPATH")]))
    # torchrun would keep one store, from which restarted ranks may read dead peers' addresses.
    defaults = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if settings.on_hang == "restart" else {}
    own = {**settings.as_variables(), "PYTHONPATH": path, UNDER_RUN: process_id}
    environment = {**defaults, **os.environ, **own, handover.LAUNCHED_ON: os.uname().nodename}
    return environment | handover.for_open_mpi(environment)


def _follow(job: Job, reach: Reach, settings: Settings, process_id: str) -> bool:
    """Reports on the job until it ends. True if it was ended for a hang."""
    if settings.server:
        note(f"watch this run at {local_server.public_url(settings.server)}/runs/{settings.run_id}")
    from stallwatch._link.link import EXIT_LIMIT_S, Link  # slow to load, so the job starts first
    from stallwatch._monitor.on_fault import FaultCommand, await_command

    origin = time.monotonic()
    who = wire.Identity(
        str(settings.run_id), str(settings.name), settings.project, identity.owner()
    )
    who.launched_before_s = 0.0

    hello = functools.partial(identity.hello, process_id, "launcher", who, origin)
    kill_order = threading.Event()
    command = FaultCommand(settings, hello) if settings.on_fault else None

    def order_kill(hang: wire.HangVerdict) -> None:
        def after_command() -> None:
            await_command(hang.finding_id)
            if verdicts.is_still_due():
                kill_order.set()

        start_thread("on-hang", after_command if command else kill_order.set)

    def take(ack: wire.Ack) -> None:
        if command is not None:
            command.take(ack.faults, ack.hang.finding_id if ack.hang else None)
        verdicts.take(ack)
        reach.take(ack)

    verdicts = Verdicts(settings, order_kill if settings.on_hang == "kill" else None, prints=True)
    link = Link(settings, hello, take)
    killed = False
    while (ending := job.wait(1.0)) is None:
        if kill_order.is_set() and not killed:
            killed = True
            # First, or ranks whose handlers exit cleanly would look as if the hang had cleared.
            link.send(wire.Batch(time.monotonic() - origin, ending=ended_on_hang()))
            link.flush(SHORT_EXIT_S)
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(job.pid)
                end_processes([parent, *parent.children(recursive=True)])
        else:
            age_s = time.monotonic() - origin
            facts = guarded(reach.look)(job.pid, age_s)
            link.send(wire.Batch(age_s, facts=facts, seeks_ranks=not reach.has_ranks))
    if settings.on_hang == "restart" and ending.stopped_by is None and link.connected:
        link.send(wire.Batch(time.monotonic() - origin))  # the ranks may have heard before us
        link.flush(EXIT_LIMIT_S)
        if killed := verdicts.stands:
            note(f"nothing in the job restarted its hung ranks; exiting with {HANG_EXIT_CODE}")
    if killed:
        ending.exit_code, ending.signal, ending.stopped_by = HANG_EXIT_CODE, None, "on-hang"
    link.send(wire.Batch(time.monotonic() - origin, ending=ending, seeks_ranks=not reach.has_ranks))
    link.close(EXIT_LIMIT_S if link.keeps_up else SHORT_EXIT_S)
    if job.return_code == 0 and ending.stopped_by is None:
        reach.conclude()
    if command is not None:
        has_failed = job.return_code != 0 and ending.stopped_by in (None, "SIGHUP")
        job.outwait(start_thread("on-fault", lambda: command.see_out(has_failed and not killed)))
        command.abort()
    return killed
