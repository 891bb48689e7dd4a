"""How long a worker may stay silent. The agent's own warning and the server share these limits."""

from __future__ import annotations

from stallwatch._core import phases
from stallwatch._core.wire import Status

DEFAULT_STALL_AFTER_S = 10.0
PATIENT_FACTOR = 6  # outside forward, backward and the optimizer, long silences are common
USUAL_FACTOR = 1.5
CAP_WITHOUT_GROUP_S = 600.0


def may_await_its_turn(status: Status) -> bool:
    """Whether a worker that has a role may be silent only because another role is at work."""
    return working_phase(status) in (phases.OTHER, phases.DATA) and status.label is None


def cap_s(status: Status) -> float:
    """Speak up well before the process group's own timeout ends the job."""
    return status.group_timeout_s / 2 if status.group_timeout_s else CAP_WITHOUT_GROUP_S


def working_phase(status: Status) -> phases.Phase:
    """On CUDA the host runs ahead, so unfinished device work says where the worker really is."""
    return status.device_phase or status.phase


def usual_limit_s(status: Status) -> float:
    """No cap may cut a limit below this: healthy steps take nearly as long."""
    return USUAL_FACTOR * max(
        status.slowest_s.get(working_phase(status), 0.0), status.due_silence_s
    )


def quiet_limit_s(status: Status, stall_after_s: float) -> float:
    """The time with no sign of life after which this worker counts as stuck."""
    if status.label_limit_s is not None:
        return status.label_limit_s
    phase = working_phase(status)
    if phase in phases.WORK and phase in status.slowest_s:
        least_s, learned_s = stall_after_s, 10 * status.slowest_s[phase]
    elif status.device_phase in phases.WORK and not status.slowest_s:
        # The GPU is at work on the first steps, and nothing says yet how long one takes.
        least_s, learned_s = PATIENT_FACTOR * stall_after_s, cap_s(status)
    else:
        least_s, learned_s = PATIENT_FACTOR * stall_after_s, 3 * status.longest_pause_s
    return max(least_s, usual_limit_s(status), min(learned_s, cap_s(status)))
