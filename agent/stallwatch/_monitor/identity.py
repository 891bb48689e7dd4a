"""Which run a process belongs to, and as which rank."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import itertools
import multiprocessing
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

import psutil

from stallwatch._core.wire import MAX_WORLD_SIZE, PROTOCOL, Hello, Identity, clip
from stallwatch._ray import worker as ray_worker
from stallwatch._settings import Settings, parse_run_id
from stallwatch._telemetry.claims import Claims

GENERATED_RUN_ID = "_STALLWATCH_GENERATED_RUN_ID"  # set where `run`, not the user, chose the id
PARENT_RUN_ID = "_STALLWATCH_PARENT_RUN_ID"
LAUNCHED_AT = "_STALLWATCH_LAUNCHED_AT"  # when `run` started the job, in ms since 1970
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),  # first: under srun and torchrun together, Slurm's number the nodes
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Set by the scheduler, the shell or the machine, or different on each rank.
_INCIDENTAL = re.compile(
    r"""(?ix)
      ^(?: SLURM | SRUN_ | SBATCH_ | PMIX?_ | OMPI_ | I_MPI_ | HYDRA_BOOT | PRTE_ | RDZV_
         | SSH_ | XDG_ | DBUS_ | KRB5 | _ )
    | (?:^|_) (?: ADDR | IP | PORT | HOST | HOSTNAMES? | HOSTFILE | NODELIST | TMPDIR ) $
    | ^(?: (?:LOCAL_|NODE_|GROUP_)?RANK | (?:HEAD|MASTER)_NODE | TE?MP | SHLVL | (?:OLD)?PWD
         | GPU_DEVICE_ORDINAL | ROCR_VISIBLE_DEVICES | ZE_AFFINITY_MASK ) $
    """
)
# An option that says where the ranks meet, with its value. Words are parted by NUL.
_MEETING_PLACE = re.compile(
    r"""(?ix)
    ( -- (?:[\w.-]*[-_.])? (?: addr | address | ip | port | hosts? | hostnames? | nodelist )
    | -- (?: rdzv[-_](?:endpoint|id) | dist[-_]url | init[-_]method )
    ) [=\s\0]+ (?!-) [^\s\0]+
    """
)
_running_jobs = Claims("jobs of a scheduler")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def host_name() -> str:
    return clip(socket.gethostname())


def new_id() -> str:
    return os.urandom(6).hex()


def new_process_id() -> str:
    return os.urandom(12).hex()


def hello(
    process_id: str, role: Literal["rank", "launcher"], who: Identity, origin: float
) -> Hello:
    return Hello(
        PROTOCOL, process_id, role, who, host_name(), os.getpid(), time.monotonic() - origin
    )


def is_first_of_job(who: Identity) -> bool:
    """Before they join a group, the children of ``mp.spawn`` all take themselves for rank 0."""
    if PARENT_RUN_ID in os.environ or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    return who.rank == 0 and multiprocessing.current_process()._identity[-1:] in ((), (1,))


def name_of(command: Sequence[str]) -> str:
    """A run's default name: its script or module."""
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    modules = [after for word, after in zip(command, command[1:], strict=False) if word == "-m"]
    return clip(os.path.basename((scripts or modules[-1:] or command or ["python"])[0]) or "python")


def owner() -> str | None:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        return clip(getpass.getuser())
    return None


def _is_slurm_task() -> bool:
    """Not an interactive shell, and not the batch script itself: they start jobs of any shape."""
    if "SLURM_PTY_PORT" in os.environ or "SLURM_PROCID" not in os.environ:
        return False
    in_a_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ
    return in_a_step or "SLURM_NODEID" not in os.environ


def scheduler_run_id(command: Sequence[str]) -> str | None:
    """The same on all nodes of a scheduler's job and after its requeue, and for no other job."""
    variables = os.environ
    is_mpi = "OMPI_COMM_WORLD_RANK" in variables and "PMIX_NAMESPACE" in variables
    # Under Slurm, mpirun's own node is outside the step that it starts on the others.
    sizes = {variables.get(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "LOCAL_SIZE")}
    job: list[object]
    if "SLURM_JOB_ID" in variables and "SLURM_PROCID" in variables and len(sizes) == 1:
        if "SLURM_PTY_PORT" in variables:
            return None
        names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
        job = [*map(variables.get, names), _chosen_words(command)]
        tasks = variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS", "1")
        # The tasks of one step have to agree, and their variables differ.
        if tasks == "1" or not _is_slurm_task():
            job += [os.path.realpath("/proc/self/cwd"), _chosen_variables()]
    elif is_mpi:
        # Open MPI 4 has only 16 bits for the namespace, but also draws a key for each job.
        key = variables.get("OMPI_MCA_orte_precondition_transports")
        job = [variables["PMIX_NAMESPACE"], key, list(command)]
    else:
        return None
    return _first_free_id(job)


def _chosen_words(command: Sequence[str]) -> list[str]:
    """Without the hosts and ports, which a requeue changes."""
    return _MEETING_PLACE.sub(r"\1", "\0".join(command)).split("\0")


def _chosen_variables() -> list[tuple[str, str]]:
    """Those that tell a script's commands apart, without those that a requeue changes."""
    chosen = {name: value for name, value in os.environ.items() if not _INCIDENTAL.search(name)}
    granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    if granted and chosen.get("CUDA_VISIBLE_DEVICES", "").count(",") == granted.count(","):
        chosen.pop("CUDA_VISIBLE_DEVICES", None)  # all that the job was given, wherever they are
    return sorted(chosen.items())


def _first_free_id(job: list[object]) -> str:
    """Twins that run at the same time are separate jobs, however alike they are."""
    place = f"{os.environ.get('SLURM_PROCID')} {place_from_variables()}"
    run_id = _digest(*job)
    for twin in itertools.count(1):
        claim = f"{run_id} {place}"
        if _running_jobs.take(claim) or not _running_jobs.is_taken(claim):
            break
        run_id = _digest(*job, twin)
    return run_id


def agree_on(store: Any, name: Literal["run_id", "world"], own_id: str) -> str | None:
    """The id that the first rank to come left in the job's rendezvous store.

    Variables cannot identify a job: torchrun's id is often the word "none", and ports are reused.
    """
    try:
        return parse_run_id(store.compare_set(f"stallwatch/{name}", "", own_id).decode())
    except (RuntimeError, ValueError, AttributeError):  # a store of the user's own making
        return None


def world_id(world_size: int, url: str | None = None) -> str:
    """By where its ranks meet, so that it is known before they have."""
    if world_size == 1:
        return new_id()
    parts = urlsplit(url or "env://")
    if parts.scheme != "env":
        return _digest(parts.netloc or parts.path)
    if "MASTER_PORT" not in os.environ:
        return _digest(os.environ.get("SLURM_STEP_ID"), os.environ.get("PMIX_NAMESPACE"))
    return _digest(f"{os.environ.get('MASTER_ADDR')}:{os.environ['MASTER_PORT']}")


def place_from_variables() -> tuple[int, int]:
    for rank_name, size_name in _RANK_VARIABLES:
        if rank_name == "SLURM_PROCID" and not _is_slurm_task():
            break
        with contextlib.suppress(KeyError, ValueError):
            rank, size = int(os.environ[rank_name]), int(os.environ[size_name])
            if 0 <= rank < size <= MAX_WORLD_SIZE:
                return rank, size
    return 0, 1


def _launcher_id() -> str | None:
    """The same for all ranks that one torchrun or ``mp.spawn`` started, and for no others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and multiprocessing.parent_process() is None:
        return None
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        return _digest(host_name(), parent.pid, round(parent.create_time()))
    return None


def _launched_before_s(has_launcher: bool) -> float | None:
    """None where the run's id comes from a process whose age is unknown."""
    if ray_worker.is_worker():
        return None
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        launched_at = now = time.time()
        if LAUNCHED_AT in os.environ:
            launched_at = int(os.environ[LAUNCHED_AT]) / 1000
        elif PARENT_RUN_ID in os.environ:
            return None
        elif has_launcher:
            launched_at = psutil.Process(os.getppid()).create_time()
        return min(max(now - launched_at, 0.0), now)
    return None


def identify(settings: Settings, place: tuple[int, int] | None) -> Identity:
    # A Ray worker inherits the variables of whatever started its node.
    rank, world_size = place or ((0, 1) if ray_worker.is_worker() else place_from_variables())
    launcher = _launcher_id()
    run_id = settings.run_id or os.environ.get(PARENT_RUN_ID) or launcher
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return Identity(
        run_id=run_id or scheduler_run_id(sys.orig_argv) or new_id(),
        name=settings.name or name_of(sys.orig_argv),
        project=settings.project,
        owner=owner(),
        rank=rank,
        world_size=world_size,
        node=_digest(host_name(), os.environ.get("GROUP_RANK")),
        cohort=launcher and _digest(launcher, restarts),
        launched_before_s=_launched_before_s(launcher is not None),
    )
