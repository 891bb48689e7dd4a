"""torch's flight recorder: reading it safely, and telling which of its entries are finished."""

from __future__ import annotations

import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from stallwatch._core import phases
from stallwatch._core.flight_recorder import Entry, fold_batches, is_finished
from stallwatch._probes.device_clock import Position
from stallwatch._probes.nccl_variables import is_switched_on, nccl_blocks_the_host
from stallwatch._probes.timeline import timeline

NCCL, OTHERS = "_dump_nccl_trace", "_dump_fr_trace"  # NCCL has a recorder of its own
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def turn_recorder_on(torch: Any) -> None:
    """It is off by default before torch 2.11, and its size is read once."""
    if torch.__version__ < "2.11" and not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[torch.__version__ < "2.8"]] = "512"


def _dump(recorder: str, entries: bool, stacks: bool = False) -> dict[str, Any]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not getattr(distributed, "is_initialized", bool)():
        return {}
    c10d = sys.modules["torch"]._C._distributed_c10d
    dump: Callable[..., bytes] | None = getattr(c10d, recorder, None)
    try:
        loaded: dict[str, Any] = pickle.loads(dump(entries, stacks, False)) if dump else {}
    except (TypeError, RuntimeError):  # an older torch takes no options; or CUDA has failed
        return {}
    return loaded


def counters() -> str:
    """Changes when any collective is issued or completed. Cheap, and free of CUDA calls."""
    return repr([_dump(recorder, entries=False).get("pg_status") for recorder in (NCCL, OTHERS)])


def nccl_has_unfinished() -> bool | None:
    """From the counters alone."""
    if nccl_blocks_the_host():  # they then stand still
        return timeline.phase == phases.WAIT or None
    statuses = _dump(NCCL, entries=False).get("pg_status", {}).values()
    pairs = [(s["last_enqueued_collective"], s["last_completed_collective"]) for s in statuses]
    return any(enqueued != completed for enqueued, completed in pairs) if pairs else None


def read_entries(recorder: str, device: Position | None, stacks: bool = False) -> list[Entry]:
    """Oldest first, each with ``done`` and ``order``. Holds the GIL, and queries CUDA events."""
    # With blocking waits no watchdog holds on to an operation or retires its entry. The entry then
    # points to an event that a later operation has taken over or, with no cache, that is freed.
    is_unwatched = recorder == NCCL and nccl_blocks_the_host()
    if is_unwatched and is_switched_on("TORCH_NCCL_CUDA_EVENT_CACHE") is False:
        return []
    entries: list[Entry] = _dump(recorder, entries=True, stacks=stacks).get("entries", [])
    finished = _count_finished(entries, device) if is_unwatched else None
    for order, entry in enumerate(entries):
        entry["order"] = order
        entry["done"] = is_finished(entry) if finished is None else order < finished
    return fold_batches(entries)


def _count_finished(entries: list[Entry], device: Position | None) -> int:
    """By our own events: the device has done what the host issued before the stay it is in."""
    if not entries or entries[-1]["state"] == "completed":  # nothing has taken over its event
        return len(entries)
    device = device or Position(None)
    offset_s = time.time() - time.monotonic()
    issued_at = [entry["time_created_ns"] / 1e9 - offset_s for entry in entries]
    before, within = (sum(at < edge for at in issued_at) for edge in (device.since, device.until))
    # A wait in which nothing was issued is for an earlier operation, as at the end of backward.
    waits_for_earlier = (device.phase or timeline.phase) == phases.WAIT and within == before
    return before - waits_for_earlier
