"""What a finding costs, as evidence."""

from __future__ import annotations

from typing import Any

from stallwatch_server.incident import LOSS_RATE, LOSS_TOTAL
from stallwatch_server.snapshot import Snapshot


def wasted_gpus(gpus: float, for_s: float) -> dict[str, Any]:
    return {LOSS_RATE: round(gpus, 3), LOSS_TOTAL: gpus * for_s / 3600} if gpus else {}


def lost_time(snapshot: Snapshot, share: float, for_s: float) -> dict[str, Any]:
    """For a share of every step that all of the run's GPUs lose."""
    share = min(max(share, 0.0), 1.0)
    named = {uuid for rank in snapshot.ranks for uuid in rank.facts.gpu_uuids}
    gpus = max(len(snapshot.ranks_by_gpu), len(named))
    return {"cost_share": round(share, 3), **wasted_gpus(share * gpus, for_s)}


def faster(lost_share: float) -> str:
    """As in "25% faster": a job that no longer loses a fifth of every step."""
    speed = 1 / max(1 - lost_share, 0.01)
    return f"{speed - 1:.0%} faster" if speed < 3 else f"{speed:.1f} times as fast"
