"""Looks at the model and its input, on the training thread."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stallwatch._probes.device_clock import device_clock
from stallwatch._probes.observed import observed


def shape_of(torch: Any, values: Iterable[Any], depth: int = 2) -> tuple[int, ...] | None:
    """The shape of the first tensor among a call's arguments."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if not value.is_nested and value.dim():
                return tuple(value.shape)
        elif depth and isinstance(value, (tuple, list, Mapping)):
            inner = list(value.values()) if isinstance(value, Mapping) else value
            if shape := shape_of(torch, inner[:16], depth - 1):
                return shape
    return None


def inspect_model(module: Any, inputs: Iterable[Any]) -> bool:
    """Note what the model is and where it lives. False for a module without parameters."""
    parameters = list(module.parameters())
    if not parameters:
        return False
    layers = [type(layer).__name__ for layer in module.modules()]
    observed.model_signature = hashlib.sha256(repr(layers).encode()).hexdigest()[:12]
    devices = {p.device.index: None for p in parameters if p.device.type == "cuda"}
    if not devices:  # its weights are offloaded
        tensors = (value for value in inputs if isinstance(value, sys.modules["torch"].Tensor))
        devices = {tensor.device.index: None for tensor in tensors if tensor.is_cuda}
    if devices and not observed.replica_devices:
        use_devices(list(devices))
    return True


def use_devices(devices: Sequence[int]) -> None:
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized() or device_clock.captures:
        return
    if len(observed.device_uuids) < (count := cuda.device_count()):
        # Reading properties opens no context. Before torch 2.5 they hold no UUID.
        uuids = (getattr(cuda.get_device_properties(index), "uuid", None) for index in range(count))
        observed.device_uuids = {index: str(uuid) for index, uuid in enumerate(uuids) if uuid}
    observed.step_device = devices[0]
    device_clock.use(cuda, devices)
