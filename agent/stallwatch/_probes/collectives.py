"""Waiting for other ranks, wherever it falls.

The functions in ``torch.distributed`` stay as they are, because the compiler recognises them by
identity. The methods beneath them are wrapped instead.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from stallwatch._core import phases
from stallwatch._core.phases import Phase
from stallwatch._core.places import Axis
from stallwatch._probes.axes import axes, global_rank
from stallwatch._probes.backward import inside_backward
from stallwatch._probes.device_clock import device_clock
from stallwatch._probes.learning.gradient_sync import gradient_sync
from stallwatch._probes.neighbours import neighbour_watch
from stallwatch._probes.observed import observed
from stallwatch._probes.patching import Arguments, Before, Keywords, follow, wrap
from stallwatch._probes.timeline import Increment, WaitingFor, timeline
from stallwatch._witness.last_call import last_call

MAX_OPEN_TRANSFERS = 32
# In these, every rank's first argument has the same size.
_SIZED_METHODS = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    **dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), "all_gather"),
    **dict.fromkeys(
        ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"), "reduce_scatter"
    ),
}
_OTHER_METHODS = (
    "all_gather_single_coalesced",
    "allgather_coalesced",
    "allgather_into_tensor_coalesced",
    "allreduce_coalesced",
    "barrier",
    "gather",
    "monitored_barrier",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "scatter",
    "shutdown",  # in destroy_process_group, where NCCL waits for the host's other ranks
)
_NOTES: dict[Axis | None, WaitingFor] = {
    "stage": WaitingFor("stage_wait_ms"),
    "tensor": WaitingFor("tensor_wait_ms"),
    "expert": WaitingFor("expert_wait_ms"),
}
_Launch = tuple[Phase, Axis | None]  # the phase to return to, and the axis of the ranks involved

_axis_of_work: weakref.WeakKeyDictionary[Any, Axis] = weakref.WeakKeyDictionary()
# By group: that of its latest transfer.
_axis_of_batch: weakref.WeakKeyDictionary[Any, Axis | None] = weakref.WeakKeyDictionary()


def install(torch: Any) -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return
    methods: dict[str, Before] = {
        **{name: functools.partial(_begin_sized, op) for name, op in _SIZED_METHODS.items()},
        **dict.fromkeys(_OTHER_METHODS, _begin_collective),
        **dict.fromkeys(("all_to_all_single", "alltoall", "alltoall_base"), _begin_all_to_all),
        **{n: functools.partial(_begin_transfer, n) for n in ("send", "recv", "recv_anysource")},
        "_end_coalescing": _launch_batch,
    }
    for name, begin in methods.items():
        wrap(distributed.ProcessGroup, name, begin, _end_launch, _launched)
    follow(distributed.ProcessGroup, "_start_coalescing", _open_batch)
    wrap(torch._C._distributed_c10d.Work, "wait", _begin_work_wait, _end_wait)
    # DDP calls these for its buffers and when it is built.
    wrap(distributed, "_broadcast_coalesced", begin_wait)
    wrap(distributed, "_verify_params_across_processes", begin_wait)


def begin_wait(args: Arguments, kwargs: Keywords) -> Phase | None:
    return begin_wait_along(None)


def begin_wait_along(axis: Axis | None) -> Phase | None:
    if timeline.phase not in phases.WAITING and (timeline.is_mine() or inside_backward()):
        return timeline.switch(phases.WAIT, _NOTES.get(axis))
    return None


def count_routed(received: Iterable[Any]) -> None:
    """Call this during the wait in which they are launched."""
    sizes = [tensor.numel() for tensor in received]
    if all(type(size) is int for size in sizes):  # not while a graph is traced
        timeline.switch(phases.WAIT, Increment("routed_elements", sum(sizes)))


def _begin_launch(axis: Axis | None) -> _Launch | None:
    previous = begin_wait_along(axis)
    return None if previous is None else (previous, axis)


def _launched(launch: _Launch, work: Any) -> None:
    if launch[1] is not None and work is not None:
        _axis_of_work[work] = launch[1]


def _end_launch(launch: _Launch) -> None:
    timeline.switch(launch[0])


def _begin_collective(args: Arguments, kwargs: Keywords) -> _Launch | None:
    if gradient_sync.has_doubts and len(args) > 1:
        gradient_sync.note_exchange(args[1])
    return _begin_launch(axes.of(args[0]))


def _begin_sized(operation: str, args: Arguments, kwargs: Keywords) -> _Launch | None:
    launch = _begin_collective(args, kwargs)
    if launch is not None and len(args) > 1:
        tensor = _first_tensor(args[1])
        on_gloo = getattr(tensor, "is_cpu", False)
        if on_gloo and args[0].size() == sys.modules["torch"].distributed.get_world_size():
            last_call.begin(operation, tensor.numel(), str(tensor.dtype))
    return launch


def _first_tensor(tensors: Any) -> Any:
    while isinstance(tensors, (list, tuple)) and tensors:
        tensors = tensors[0]
    return tensors


def _begin_all_to_all(args: Arguments, kwargs: Keywords) -> _Launch | None:
    launch = _begin_collective(args, kwargs)
    if launch is not None and len(args) > 1:
        count_routed(args[1] if isinstance(args[1], (list, tuple)) else args[1:2])
    return launch


def _begin_transfer(method: str, args: Arguments, kwargs: Keywords) -> _Launch | None:
    """The flight recorder misses gloo's sends and receives, and forgets old ones."""
    group, operation = args[0], method[:4]
    if gradient_sync.has_doubts and len(args) > 1:
        gradient_sync.note_exchange(args[1])
    peer = args[2] if len(args) > 2 and method != "recv_anysource" else None
    transfer = (operation, getattr(group, "group_name", ""), peer)
    observed.transfers = [*observed.transfers[1 - MAX_OPEN_TRANSFERS :], transfer]
    observed.transfer_counts[transfer] += 1
    axis = axes.of(group)
    if peer is not None and (overall := global_rank(group, peer)) is not None:
        neighbour_watch.note(operation, overall, _first_tensor(args[1]))
        if overall in axes.other_stages:  # Megatron and DeepSpeed send in the world's group too
            axis = "stage"
    _axis_of_batch[group] = axis
    return _begin_launch(axis)


def _open_batch(args: Arguments, kwargs: Keywords, result: object) -> None:
    _axis_of_batch.pop(args[0], None)


def _launch_batch(args: Arguments, kwargs: Keywords) -> _Launch | None:
    """NCCL launches a batch as a whole, and gives one handle for it."""
    return _begin_launch(_axis_of_batch.get(args[0]) or axes.of(args[0]))


def _begin_work_wait(args: Arguments, kwargs: Keywords) -> Phase | None:
    return begin_wait_along(_axis_of_work.get(args[0]) if _axis_of_work else None)


def _end_wait(previous: Phase) -> None:
    if observed.transfers:
        # There is no telling which one is done, so all stay until there were as many waits.
        observed.waits_since_transfer += 1
        if observed.waits_since_transfer >= len(observed.transfers) or device_clock.is_usable:
            observed.transfers, observed.waits_since_transfer = [], 0
    if sys.exc_info()[1] is None:
        last_call.end()
    timeline.switch(previous)
