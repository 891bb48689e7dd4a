"""A run's workers, as the dashboard shows them."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch_server.api.replies import Worker
from stallwatch_server.diagnosis.run_state import outcome
from stallwatch_server.snapshot import Process, Snapshot
from stallwatch_server.store.records.gpus import gpus_of

MAX_ABSENT_RANKS = 4096
SILENCE_MARGIN_S = 3


def silent_after_s(snapshot: Snapshot, storing_s: float) -> int:
    """Longer where the server has asked for fewer batches, or is late in storing them."""
    fresh_s = max((rank.fresh_s for rank in snapshot.ranks), default=0)
    return int(fresh_s + 2 * storing_s) + SILENCE_MARGIN_S


def describe_workers(snapshot: Snapshot) -> list[Worker]:
    """A rank that never reported is listed too: its absence may be the fault."""
    present = [worker for process in snapshot.ranks for worker in _workers(snapshot, process)]
    expected = range(min(snapshot.world_size, MAX_ABSENT_RANKS))
    absent = [Worker(rank=r, condition="absent") for r in expected if r not in snapshot.by_rank]
    return sorted(present + absent, key=lambda worker: worker.rank)


def _workers(snapshot: Snapshot, process: Process) -> Iterator[Worker]:
    status, facts = process.status, process.facts
    rank = Worker(
        rank=process.rank,
        host=process.host,
        gpus=[gpu.index for gpu in gpus_of(snapshot, process)],
        condition=outcome(process) if process.has_ended else process.condition,
        phase=status.label or status.device_phase or status.phase,
        phase_s=round(status.phase_s),
        step=status.step,
        heard_at=round(process.received_at.get("status", process.heard_at), 1),
    )
    if len(facts.replica_devices) < 2:
        yield rank
        return
    uuids = dict(enumerate(facts.replica_gpu_uuids))
    for replica in range(len(facts.replica_devices)):
        gpu = snapshot.gpu_named(uuids.get(replica))
        yield rank.model_copy(update={"replica": replica, "gpus": [gpu.index] if gpu else []})
