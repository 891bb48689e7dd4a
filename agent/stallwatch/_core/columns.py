"""Every series and its columns, with their charts and the driver's calls that read them.

A name ends in its unit. Names are stored, so none ever changes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, NewType, cast

from stallwatch._core.phases import Phase

SeriesKind = Literal[
    "steps", "replicas", "logged", "gpu", "gpu_process", "allocator", "process", "host",
    "non_finite",  # made by the server: the steps at which a logged value was NaN or infinite
]  # fmt: skip
LoggedName = NewType("LoggedName", str)  # the columns of `logged` are named by the user

# fmt: off
Column = Literal[
    # steps, replicas: a row for each step, whose `time` is when it ended
    "time", "step_ms", "data_ms", "forward_ms", "backward_ms", "wait_ms", "optimizer_ms", "eval_ms",
    "other_ms", "scatter_ms", "replicate_ms", "gather_ms", "gc_ms", "batch_size", "input_elements",
    "micro_batches", "skipped_steps", "replicas_used", "device", "device_clock",
    "stage_wait_ms", "tensor_wait_ms", "expert_wait_ms", "routed_elements", "tokens",
    "checkpoint_ms", "unsplit_ms",
    # gpu: a row each second, as in all below
    "memory_used_mib", "utilization_percent", "power_w", "power_limit_w", "temperature_c",
    "sm_clock_mhz", "sm_clock_max_mhz", "throttle_reasons", "ecc_uncorrected_total",
    "sm_activity_percent", "tensor_activity_percent",
    # gpu_process
    "memory_mib",
    # allocator
    "allocated_mib", "reserved_mib", "peak_mib", "allocated_mib_total", "retries_total",
    "steps_total",
    # process, host
    "cpu_percent", "rss_mib", "ram_used_mib", "ram_limit_mib", "shm_used_mib", "shm_total_mib",
    "disk_read_mib_per_s", "disk_write_mib_per_s", "oom_kills_total", "own_mib", "loader_mib",
]
# fmt: on


# A short step with many waits is split into these only once in so many steps, the same on all
# ranks. The others have `unsplit_ms` in their place. A prime keeps out of step with a job's habits.
SPLIT_COLUMNS: tuple[Column, ...] = (
    "forward_ms", "backward_ms", "wait_ms", "stage_wait_ms", "tensor_wait_ms", "expert_wait_ms",
)  # fmt: skip
SPLIT_EVERY_STEPS = 7


def column_of(phase: Phase | Literal["gc"]) -> Column:
    """The time that a step spent in a phase, or in garbage collection."""
    return cast("Column", f"{phase}_ms")


class NvmlCall(NamedTuple):
    names: str  # of the function after "nvmlDevice", from newest to oldest
    constants: tuple[str, ...] = ()  # its arguments, as named after "NVML_"
    divisor: int = 1


NVML_CALLS: dict[Column, NvmlCall] = {
    "power_w": NvmlCall("GetPowerUsage", divisor=1000),
    "power_limit_w": NvmlCall("GetEnforcedPowerLimit", divisor=1000),
    "temperature_c": NvmlCall("GetTemperatureV GetTemperature", ("TEMPERATURE_GPU",)),
    "sm_clock_mhz": NvmlCall("GetClockInfo", ("CLOCK_SM",)),
    "sm_clock_max_mhz": NvmlCall("GetMaxClockInfo", ("CLOCK_SM",)),
    "throttle_reasons": NvmlCall("GetCurrentClocksEventReasons GetCurrentClocksThrottleReasons"),
    "ecc_uncorrected_total": NvmlCall(
        "GetTotalEccErrors", ("MEMORY_ERROR_TYPE_UNCORRECTED", "VOLATILE_ECC")
    ),
}


@dataclass(frozen=True)
class Chart:
    id: str
    title: str
    kind: SeriesKind
    column: Column
    unit: str  # as shown: a column in MiB may be drawn in GiB
    limit: Column | None = None  # holds the ceiling


# A run's page draws those whose column the run reports, in this order.
CHARTS = (
    Chart("token-rate", "Tokens a second", "steps", "tokens", ""),  # of all ranks together
    Chart("step-time", "Step time", "steps", "step_ms", "ms"),
    Chart("wait-time", "Waiting for other ranks", "steps", "wait_ms", "ms"),
    Chart("replica-time", "Forward time by replica", "replicas", "forward_ms", "ms"),
    Chart("gpu-memory", "GPU memory", "gpu", "memory_used_mib", "GiB"),
    Chart("gpu-utilization", "GPU utilization", "gpu", "utilization_percent", "%"),
    Chart("gpu-sm", "SM activity", "gpu", "sm_activity_percent", "%"),
    Chart("gpu-tensor", "Tensor-core activity", "gpu", "tensor_activity_percent", "%"),
    Chart("gpu-power", "GPU power", "gpu", "power_w", "W", "power_limit_w"),
    Chart("gpu-temperature", "GPU temperature", "gpu", "temperature_c", "°C"),
    Chart("gpu-clock", "GPU clock", "gpu", "sm_clock_mhz", "MHz", "sm_clock_max_mhz"),
    Chart("allocated", "Memory held by tensors", "allocator", "allocated_mib", "GiB"),
    Chart("host-cpu", "Host CPU", "host", "cpu_percent", "%"),
    Chart("host-ram", "Host memory", "host", "ram_used_mib", "GiB", "ram_limit_mib"),
    Chart("rank-ram", "Memory by rank", "process", "rss_mib", "GiB"),
    Chart("loader-ram", "Loader workers' memory", "process", "loader_mib", "GiB"),
    Chart("host-shm", "Shared memory", "host", "shm_used_mib", "GiB", "shm_total_mib"),
    Chart("disk-read", "Disk reads", "host", "disk_read_mib_per_s", "MiB/s"),
    Chart("disk-write", "Disk writes", "host", "disk_write_mib_per_s", "MiB/s"),
)
