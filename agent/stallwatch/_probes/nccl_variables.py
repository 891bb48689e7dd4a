"""How the job has set up torch's NCCL backend."""

from __future__ import annotations

import os


def is_switched_on(*names: str) -> bool | None:
    """A variable of torch's, under its names from new to old. None if it is unset."""
    value = next(filter(None, map(os.environ.get, names)), None)
    return None if value is None else value.lower() in ("1", "y", "yes", "t", "true")


def nccl_blocks_the_host() -> bool:
    return bool(is_switched_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"))
