"""Stallwatch: a live monitor for multi-GPU PyTorch training.

Every function here is harmless when no monitor is active.
"""

from __future__ import annotations

import sys

if sys.platform == "win32":
    from stallwatch import _windows as _lifecycle
    from stallwatch._windows import Label as _Label
    from stallwatch._windows import is_being_compiled as _is_being_compiled
else:
    from stallwatch._monitor import lifecycle as _lifecycle
    from stallwatch._probes.labels import Label as _Label
    from stallwatch._probes.patching import is_being_compiled as _is_being_compiled

__all__ = ["finish", "init", "log", "phase", "step"]
__version__ = "0.1.0"


def init(
    *,
    name: str | None = None,
    project: str | None = None,
    server: str | None = None,
    run_id: str | None = None,
    stall_after: float | None = None,
) -> None:
    """Monitor this process. Arguments take precedence over ``STALLWATCH_*`` variables.

    Call it in every rank, before or after importing torch. It does nothing in a process that is
    monitored already, as under ``stallwatch run``.
    """
    _lifecycle.init(
        {
            "name": name,
            "project": project,
            "server": server,
            "run_id": run_id,
            "stall_after": stall_after,
        }
    )


def log(**values: object) -> None:
    """Record numbers, or tensors of one element, for this step. Never waits for the GPU."""
    if not _is_being_compiled():
        _lifecycle.log(values)


def phase(name: str, stall_after: float | None = None) -> _Label:
    """Name a stretch of code, as a ``with`` block or a decorator.

    ``stall_after`` is how many seconds without a sign of life count as a hang there. Time under
    ``data``, ``forward``, ``backward``, ``optimizer``, ``eval`` or ``wait`` counts as that phase.
    """
    return _Label(name, stall_after)


def step() -> None:
    """End a step, in a loop without a torch optimizer. Optimizers then no longer end steps."""
    if not _is_being_compiled():
        _lifecycle.step()


def finish() -> None:
    """End this process's part in the run now; otherwise that happens when the process exits."""
    _lifecycle.finish()
