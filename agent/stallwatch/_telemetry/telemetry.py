"""Everything that a worker reports about its machine."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping

from stallwatch._core.wire import Facts, Gpu, clip
from stallwatch._probes.observed import observed
from stallwatch._rows import Rows
from stallwatch._telemetry import visible
from stallwatch._telemetry.allocator import AllocatorSampler
from stallwatch._telemetry.claims import Claims, user_mark, worker_mark
from stallwatch._telemetry.host import HostSampler
from stallwatch._telemetry.poller import Poller
from stallwatch._telemetry.run_facts import RunFacts
from stallwatch._telemetry.sampler import GpuSampler

LAST_ROUND_S = 0.5


class Telemetry:
    def __init__(
        self,
        rows: Rows,
        run_id: str,
        origin: float,
        relay_address: Callable[[], str | None] = lambda: None,
    ) -> None:
        """``origin`` is when ``at_s`` was zero, on the monotonic clock."""
        self._claims = Claims(run_id)
        self._poller = Poller()
        self._run = RunFacts()
        self.allocator = AllocatorSampler(rows)
        self._host = HostSampler(rows, self._claims, clip(socket.gethostname()))
        self._sampler = GpuSampler(rows, self._claims, self._poller, origin, relay_address)
        for task in (self._leave_marks, self._host.sample):
            self._poller.add(task)
        run = self._run
        for task in (run.find_cpu, run.find_commit, run.digest_script, self._sampler.open):
            self._poller.add(task, once=True)
        self._poller.start()

    @property
    def gpus(self) -> list[Gpu]:
        return self._sampler.gpus

    def facts(self) -> Facts:
        """Called once a second on the agent's thread, and so never blocks."""
        facts = self._run.read()
        if self._sampler.driver_version is not None:
            facts.versions["driver"] = self._sampler.driver_version
        facts.shm_total_mib = self._host.shm_total_mib
        facts.asked_gpu_uuids = visible.asked_for(_device_variables(), self._sampler.inventory)
        facts.gpu_uuids = self._used_uuids()
        return facts

    def uuid_of(self, ordinal: int) -> str | None:
        """The driver's UUID for a CUDA ordinal: from torch, or else from the variables."""
        inventory = self._sampler.inventory
        uuids = visible.by_ordinal(_device_variables(), inventory) or []
        expected = dict(enumerate(uuids)).get(ordinal)
        told = observed.device_uuids.get(ordinal)
        return clip(visible.from_torch(told, inventory, expected)) if told else expected

    def sample_allocator(self) -> None:
        """For the training thread. Another would wait for the allocator's lock while it holds the
        GIL, and so freeze a rank that is merely blocked in ``cudaFree``."""
        self.allocator.sample()

    def warn_of_silent_driver(self) -> None:
        self._sampler.warn_if_silent()

    def follow_run(self, run_id: str) -> None:
        """Share tasks with the run that the job's nodes agreed on."""
        self._claims.follow_run(run_id)

    def stop(self) -> None:
        self._poller.stop(LAST_ROUND_S)
        self._claims.close()
        self._sampler.close()

    def abandon(self) -> None:
        """In a forked child, where no lock may be taken."""
        self._claims.abandon()

    def _used_uuids(self) -> list[str]:
        ordinals = dict.fromkeys((observed.step_device, *self.allocator.ordinals))
        uuids = (self.uuid_of(ordinal) for ordinal in ordinals if ordinal is not None)
        return list(dict.fromkeys(filter(None, uuids)))

    def _leave_marks(self) -> None:
        for mark in (worker_mark(os.getpid()), *map(user_mark, self._used_uuids())):
            self._claims.take(mark)


def _device_variables() -> Mapping[str, str]:
    values = {name: os.environ.get(name) for name in (visible.VISIBLE, "CUDA_DEVICE_ORDER")}
    return {name: value for name, value in values.items() if value is not None}
