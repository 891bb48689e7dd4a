"""What the job's side does when the server confirms a hang.

`--on-hang kill` is carried out by `stallwatch run`. For `restart`, each rank ends itself, or its
witness ends it: a rank hears only of its own attempt's hang, so no order can hit the next one.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable

import psutil

from stallwatch._core.wire import Ack, Ending, HangVerdict
from stallwatch._guard import note
from stallwatch._settings import Settings
from stallwatch._telemetry.claims import Claims

HANG_EXIT_CODE = 86
GRACE_S = 5.0
STANDS_S = 10.0  # an older acknowledgement may be about an attempt that has been replaced
_HOW_TO_RESTART = "Give torchrun --max-restarts, or have your scheduler requeue the job"
_announcements = Claims("hangs")


def ended_on_hang() -> Ending:
    return Ending(exit_code=HANG_EXIT_CODE, stopped_by="on-hang")


class Verdicts:
    """An acknowledgement carries a verdict only after its evidence has been committed."""

    def __init__(
        self, settings: Settings, act: Callable[[HangVerdict], object] | None, prints: bool
    ) -> None:
        self._kills, self._act, self._prints = settings.on_hang == "kill", act, prints
        self._last_finding_id: str | None = None
        self._stands_until = -math.inf

    @property
    def stands(self) -> bool:
        """Whether the server's latest word is that this process's attempt hangs."""
        return time.monotonic() < self._stands_until

    def is_still_due(self) -> bool:
        """After a wait. If not, the same hang is acted on anew, should it be confirmed again."""
        if not (stands := self.stands):
            self._last_finding_id = None
        return stands

    def take(self, ack: Ack) -> None:
        stands_s = STANDS_S + ack.interval_s - 1
        self._stands_until = -math.inf if ack.hang is None else time.monotonic() + stands_s
        if ack.hang is None or ack.hang.finding_id == self._last_finding_id:
            return
        self._last_finding_id = ack.hang.finding_id
        if self._prints:
            ending = f"\n  Ending the job with exit code {HANG_EXIT_CODE}, as --on-hang kill asks."
            note(ack.hang.summary + (ending if self._kills else ""))
        if self._act is not None:
            self._act(ack.hang)


def ends_itself(settings: Settings, under_run: bool) -> bool:
    """Whether a rank has to act on a hang."""
    return settings.on_hang == "restart" or (settings.on_hang == "kill" and not under_run)


def _restarts() -> tuple[int, int]:
    """How many torchrun has made, and how many it may."""
    try:
        used, allowed = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")
        return int(os.environ[used]), int(os.environ[allowed])
    except (KeyError, ValueError):
        return 0, 0


def warn_if_nothing_restarts() -> None:
    if not _restarts()[1] and "SLURM_JOB_ID" not in os.environ:
        note(
            "--on-hang restart only ends the ranks, and neither torchrun nor Slurm is set to "
            f"start these again. {_HOW_TO_RESTART}."
        )


def announce_restart(hang: HangVerdict, under_run: bool) -> None:
    """By the first rank of a node to act: the others may be dead before they hear of it."""
    if not _announcements.take(hang.finding_id):
        return
    used, allowed = _restarts()
    spent = f"torchrun has used up its --max-restarts={allowed}. " if allowed else ""
    if used < allowed:
        outlook = f"torchrun will start them again (restart {used + 1} of {allowed})."
    elif "SLURM_JOB_ID" in os.environ:
        outlook = f"{spent}They start again only if the Slurm job is requeued."
    else:
        outlook = f"{spent}Nothing will restart them. {_HOW_TO_RESTART}."
    summary = "" if under_run else f"{hang.summary}\n  "
    note(f"{summary}Ending the ranks, as --on-hang restart asks. {outlook}")


def kill_children(pid: int) -> None:
    """A stuck loader worker would outlive its rank."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def end_processes(processes: list[psutil.Process]) -> None:
    """Ask first; but a suspended or deadlocked process may never act on SIGTERM."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.terminate()
            process.resume()
    deadline = time.monotonic() + GRACE_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
