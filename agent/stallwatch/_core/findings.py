"""A finding: what a rule or `explain` concludes, as it is stored, served and sent."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import msgspec

from stallwatch._core.errors.known import ErrorCause
from stallwatch._core.wire import Frame

# Kinds and causes are stored and public: add to them, and never rename one.
# fmt: off
Kind = Literal[
    "hang", "pause", "crash", "straggler", "slowdown", "bottleneck", "imbalance", "memory",
    "hardware", "config", "numerics", "restart_loop",
]
Cause = Literal[
    ErrorCause,  # of a crash; a few also serve other kinds
    "stuck_rank", "data_loader", "frozen", "rank_missing", "hidden_exception", "launch_blocking",
    "transport", "unknown", "busy", "debugger",
    "compute", "data", "host", "communication", "data_parallel", "rotating", "shared_gpu",
    "partition", "hot_experts", "slow_link",
    "idle_gpu", "idle_replica", "memory", "stray_context", "utilization", "leak", "near_limit",
    "throttled", "small_shm", "pinned_loader", "non_finite_loss",
    "unsynced_gradients", "same_order", "same_batches",
]
# How an incident came to its end. `ended` is for older findings, which do not record how.
AttemptEnd = Literal["finished", "failed", "stopped", "killed", "lost", "ended"]
Closing = Literal["recovered", "explained", "withdrawn", AttemptEnd, "restarted", "retried"]
# fmt: on
Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # rising
# These leave a fault unmended at its attempt's end. The last two close a crash.
UNMENDED: tuple[Closing, ...] = (*get_args(AttemptEnd), "restarted", "retried")

_PRIVATE = {"exclude": True}  # pydantic leaves such a field out of replies too
_GROWING = {"description": "Later versions may add values."}


@dataclass(frozen=True)
class Suspect:
    rank: int | None = None
    replica: int | None = None
    host: str | None = None
    gpu: int | None = None  # the index that nvidia-smi shows


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str
    source: str | None = None

    @classmethod
    def of(cls, frame: Frame | None) -> Location | None:
        return None if frame is None else cls(frame.file, frame.line, frame.function, frame.source)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One incident, with all of its suspects."""

    kind: Kind = field(metadata=_GROWING)
    cause: Cause | None = field(metadata=_GROWING)
    severity: Severity
    title: str
    advice: str
    evidence: dict[str, Any] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    location: Location | None = None
    # Tells apart the findings that one rule can hold open together.
    incident: str = field(default="", metadata=_PRIVATE)

    # A rule leaves the rest to the server.
    id: str = ""
    rule: str = field(default="", metadata=_PRIVATE)
    state: Literal["open", "resolved"] = "open"
    began_at: float | None = None  # the fault itself, some time before it was found
    opened_at: float = 0.0
    confirmed_at: float = field(default=0.0, metadata=_PRIVATE)  # when its rule last saw it
    clear_since: float | None = field(default=None, metadata=_PRIVATE)  # and has not since
    resolved_at: float | None = None
    closed_at: float | None = None  # the fault's end, which leaves some findings open
    closed_as: Closing | None = field(default=None, metadata=_GROWING)
    acknowledged_at: float | None = None
    acknowledged_by: str | None = None  # a token's name, on a server that asks for one
    muted: bool = False
    loop_id: str | None = None  # of the restart loop that it has become part of

    @property
    def outlasted_attempt(self) -> bool:
        return self.closed_as in UNMENDED

    def as_json(self) -> dict[str, Any]:
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.metadata != _PRIVATE}
        return dict(msgspec.to_builtins(public))
