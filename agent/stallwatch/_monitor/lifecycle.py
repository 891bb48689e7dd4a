"""When a process becomes a worker, and when it stops being one.

Many processes of a job import torch: launchers, loader workers, compile workers. All are armed,
which only installs the probes. A process wakes, and starts to report, if a launcher made it a
rank, if it joins a process group, or if it trains. Running a model is enough, except in a process
that starts workers or belongs to a pool.

Every Python under `stallwatch run` imports this module, so the rest is imported on waking.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stallwatch._guard import guarded
from stallwatch._imports import when_imported
from stallwatch._monitor import exits, handover, roll_call
from stallwatch._monitor.switches import UNDER_RUN, is_disabled, keeps_output
from stallwatch._output.tap import tap
from stallwatch._probes.cuda_graphs import now_or_at_each_replay
from stallwatch._probes.timeline import timeline
from stallwatch._ray import driver as ray_driver
from stallwatch._ray import training as ray_training
from stallwatch._ray import worker as ray_worker
from stallwatch._witness.handlers import handlers

if TYPE_CHECKING:
    from stallwatch._monitor.joining import Joining
    from stallwatch._monitor.monitor import Monitor

_PARENT_WORKER = "_STALLWATCH_WORKER_PID"
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")

monitor: Monitor | None = None
_armed = False
_finished = False
_launches = False  # it has started workers
_overrides: Mapping[str, object] = {}


def _is_helper() -> bool:
    """Whether a worker started this process, to load data or to compile, say."""
    return os.environ.get(_PARENT_WORKER, str(os.getpid())) != str(os.getpid())


@guarded
def arm() -> None:
    global _armed
    if _armed or is_disabled():
        return
    _armed = True
    handover.unpack()
    roll_call.answer(roll_call.ARMED)
    os.register_at_fork(after_in_child=_forget_parent)
    atexit.register(finish, process_exits=True)
    handlers.notice_the_user()
    if not _is_helper():
        timeline.reset(_wake_on_use)
        if keeps_output():
            tap.install()  # now, since a job prints its configuration before it trains
    exits.follow_uncaught(_report_crash)
    when_imported(
        "multiprocessing", lambda _: exits.follow_child_process(_report_crash, _finish_child)
    )
    when_imported("torch", _on_torch)
    if UNDER_RUN in os.environ:
        when_imported("deepspeed.launcher.multinode_runner", handover.follow_deepspeed)
    ray_driver.install(_become_ray_driver, arm_ray_worker, workers_inherit=UNDER_RUN in os.environ)
    ray_training.install(_begin_ray_training, _report_crash, finish)


@guarded
def arm_ray_worker() -> None:
    """It is no helper, even if a process that reports has started its cluster."""
    os.environ.pop(_PARENT_WORKER, None)
    arm()
    if _armed and monitor is None:
        timeline.reset(_wake_on_use)


@guarded
def init(overrides: Mapping[str, object]) -> None:
    global _overrides, _finished
    if is_disabled() or monitor is not None:
        return
    if UNDER_RUN not in os.environ:
        _overrides = overrides
    _finished = False
    arm()
    # A spawned loader worker imports the main script again, and so may come here too.
    if not (_is_helper() and _runs_as_child()):
        wake()


def _runs_as_child() -> bool:
    """Whether ``multiprocessing`` started this process."""
    module = sys.modules.get("multiprocessing")
    return module is not None and (
        module.parent_process() is not None or hasattr(module.current_process(), "_inheriting")
    )


def _wake_on_use(trains: bool) -> None:
    # A pool's worker may run a model to prepare data, and then sit idle for good.
    is_in_pool = _runs_as_child() or (ray_worker.is_worker() and not ray_worker.users_actor())
    if trains or not (_launches or is_in_pool):
        wake()


def _on_torch(torch: Any) -> None:
    from stallwatch._monitor import joining
    from stallwatch._probes.install import install
    from stallwatch._watchdog.recorder import turn_recorder_on

    install(torch)
    turn_recorder_on(torch)
    joining.install(torch, _join)
    joining.follow_spawn(_become_launcher)
    is_launched = all(name in os.environ for name in _LAUNCHER_VARIABLES)
    if is_launched and not (_is_helper() or ray_worker.is_worker()):
        wake()


@guarded
def wake(joining: Joining | None = None) -> Monitor | None:
    """Start to report."""
    global monitor
    if monitor is not None and monitor.only_launches:
        timeline.reset()
        monitor.become_rank()
    elif monitor is None and not _finished:
        timeline.reset()  # if waking fails, it is not tried at every call
        loaders = sys.modules.get("torch.utils.data")
        if loaders is not None and loaders.get_worker_info() is not None:
            return None
        from stallwatch._monitor.joining import Joining
        from stallwatch._monitor.monitor import Monitor

        os.environ[_PARENT_WORKER] = str(os.getpid())
        roll_call.answer(roll_call.REPORTS)
        monitor = Monitor(_overrides, joining or Joining(), _launches)
        if (children := sys.modules.get("multiprocessing.util")) and _runs_as_child():
            children.Finalize(
                None, _finish_child, exitpriority=0
            )  # for one that is in run() already
    return monitor


def _join(joining: Joining) -> None:
    if (woken := wake(joining)) is not None:
        woken.join(joining)


def _become_launcher() -> None:
    global _launches
    _launches = True
    if monitor is not None:
        monitor.become_launcher()
        if monitor.only_launches:
            timeline.reset(_wake_on_use)


def _become_ray_driver() -> dict[str, str] | None:
    """The variables for its workers."""
    from stallwatch._settings import Settings

    _become_launcher()
    if monitor is not None:
        variables = monitor.variables_for_workers()
    elif UNDER_RUN in os.environ:
        variables = {**Settings.read().as_variables(), UNDER_RUN: os.environ[UNDER_RUN]}
    else:
        return None
    variables.pop("STALLWATCH_ROLE", None)  # each has its own
    return variables


@guarded
def _begin_ray_training() -> None:
    """On the thread that is to train. Tune may give one process a trial after another."""
    global _finished
    _finished = False
    if monitor is None:
        timeline.reset(_wake_on_use)
    else:
        timeline.take_over()


def _report_crash(error: BaseException) -> None:
    if monitor is not None:
        monitor.report_crash(error)


@guarded
def log(values: Mapping[str, object]) -> None:
    timeline.is_mine()  # wakes an armed process
    if monitor is not None:
        monitor.logged.log(values)


@guarded
def step() -> None:
    if timeline.take_over():
        now_or_at_each_replay(timeline.end_users_step)


@guarded
def finish(process_exits: bool = False) -> None:
    global monitor, _finished
    ending, monitor, _finished = monitor, None, True
    try:
        if ending is not None:
            ending.finish(process_exits)
    finally:
        timeline.reset()


def _finish_child() -> None:
    finish(process_exits=True)


@guarded
def _forget_parent() -> None:
    """A forked child stays inert, unless it goes on to join a process group."""
    global monitor, _launches
    inherited, monitor, _launches = monitor, None, False
    timeline.reset()
    tap.remove()
    if inherited is not None:
        inherited.abandon()
