"""Waiting under FSDP.

On CUDA, FSDP's collectives run on side streams, between copies that are the rank's own work. The
step waits only where its stream waits for one of theirs. On the CPU the collectives' probes see it.
"""

from __future__ import annotations

import sys
from typing import Any

from stallwatch._core.phases import Phase
from stallwatch._imports import when_imported
from stallwatch._probes.collectives import begin_wait
from stallwatch._probes.device_clock import device_clock
from stallwatch._probes.models import use_devices
from stallwatch._probes.nccl_variables import nccl_blocks_the_host
from stallwatch._probes.observed import observed
from stallwatch._probes.patching import Arguments, Keywords, wrap
from stallwatch._probes.timeline import timeline


def install(torch: Any) -> None:
    probe = _FsdpProbe()
    when_imported("torch.distributed.fsdp._runtime_utils", probe.on_fsdp1)
    for package in ("fsdp._fully_shard", "_composable.fsdp"):  # the latter before torch 2.6
        when_imported(f"torch.distributed.{package}._fsdp_param_group", probe.on_fsdp2)


class _FsdpProbe:
    def __init__(self) -> None:
        self._inside = False
        self._mutes: bool | None = None  # known at the first use

    def on_fsdp1(self, runtime: Any) -> None:
        for name in ("_pre_forward_unshard", "_pre_backward_hook", "_post_backward_hook"):
            wrap(runtime, name, self._enter, self._leave)

    def on_fsdp2(self, module: Any) -> None:
        # A pipeline calls the last one itself, outside backward.
        for name in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward"):
            wrap(module.FSDPParamGroup, name, self._enter, self._leave)

    def _enter(self, args: Arguments, kwargs: Keywords) -> bool | None:
        if self._inside or not timeline.active:
            return None
        if observed.step_device is None:  # with CPU offload, no parameter shows the device
            device = getattr(args[0], "compute_device", None) or getattr(args[0], "device", None)
            if getattr(device, "type", None) != "cuda":
                return None
            use_devices([device.index])  # type: ignore[union-attr]
        if self._mutes is None:
            # Launching on a side stream takes none of the step's time, unless the host blocks.
            self._mutes = not nccl_blocks_the_host()
            wrap(sys.modules["torch"].cuda.Stream, "wait_event", self._begin_wait, self._end_wait)
        self._inside, timeline.muted = True, self._mutes
        return True

    def _leave(self, token: bool) -> None:
        self._inside = timeline.muted = False

    def _begin_wait(self, args: Arguments, kwargs: Keywords) -> Phase | None:
        if not (self._inside and device_clock.times(args[0])):
            return None
        timeline.muted = False
        previous = begin_wait(args, kwargs)
        timeline.muted = bool(self._mutes)
        return previous

    def _end_wait(self, previous: Phase) -> None:
        timeline.muted = False
        timeline.switch(previous)
        timeline.muted = bool(self._mutes)
