"""What the routes answer. `make types` turns these into the dashboard's frontend/api.d.ts."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import pydantic
from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from stallwatch._core import findings, wire
from stallwatch._core.columns import Chart, Column
from stallwatch._core.phases import Phase
from stallwatch_server import clock
from stallwatch_server.gpus import use
from stallwatch_server.loss import Loss
from stallwatch_server.run_states import RunState
from stallwatch_server.store.records.restarts import Restart

Tone = Literal["good", "neutral", findings.Severity]
Order = Literal["rank", "stage", "context", "tensor", "expert", "role", "host"]  # of the heatmap
Values = list[float | None]  # NaN and the infinities go out as null
Phases = dict[Phase, float]
# pydantic cannot read a msgspec struct, so scripts/dashboard_schema.py adds this one's schema.
Thread = Annotated[
    pydantic.InstanceOf[wire.Thread],
    pydantic.PlainSerializer(msgspec.to_builtins),
    pydantic.WithJsonSchema({"tsType": "Thread"}),
]


class Reply(BaseModel):
    model_config = ConfigDict(
        from_attributes=True, json_schema_serialization_defaults_required=True
    )


class Problem(Reply):
    detail: str


def problem(status: int, description: str) -> dict[int | str, dict[str, Any]]:
    """For a route's ``responses``."""
    return {status: {"model": Problem, "description": description}}


class RunName(Reply):
    id: str
    name: str


class Run(RunName):
    project: str
    owner: str | None
    state: RunState
    world_size: int
    steps: int
    started_at: float
    heard_at: float
    muted: bool
    tags: list[str] = []  # `status` may be newer than its server
    note: str = ""
    token_revoked_at: float | None = None


class RunPage(Reply):
    runs: list[Run]
    next_cursor: str | None


class Findings(Reply):
    findings: list[findings.Finding]


class Place(Reply):
    role: str | None
    stage: int | None
    context: int | None
    tensor: int | None
    expert: int | None


class Rank(Reply):
    rank: int
    host: str
    place: Place


class Ranks(Reply):
    layout: str | None
    ranks: list[Rank]


# The rest is private: it serves the dashboard, `status` and `report`.


class Push(Reply):
    now: float = Field(default_factory=clock.now)
    behind: str | None = None  # a sentence, while the server lags


@dataclass(frozen=True, kw_only=True)
class RunFinding(findings.Finding):
    attempt: int
    current: bool  # the attempt that is shown has it, or ended with it
    closing: str | None = None  # how it ended, in words
    cost: str | None = None  # in all, once it has ended


@dataclass(frozen=True, kw_only=True)
class ListedFinding(RunFinding):
    # `status` may be older than its server.
    kind: SkipValidation[findings.Kind]
    cause: SkipValidation[findings.Cause | None]
    closed_as: SkipValidation[findings.Closing | None] = None
    evidence: dict[str, Any] = field(default_factory=dict, metadata={"exclude": True})


class Verdict(Reply):
    tone: Tone
    title: str
    finding_id: str | None = None  # of the finding whose title this is
    advice: str | None = None  # where no finding gives it
    is_paused: bool = False


class Progress(Reply):
    summary: str
    basis: str  # the count, and where it comes from
    share: float | None = None
    of_epoch: bool = False  # the share and the time left are the present epoch's, not the run's
    left: str | None = None
    left_s: float | None = None


class Training(Reply):
    progress: Progress | None = None
    loss: Loss | None = None
    tokens_per_s: float | None = None


class Trend(Reply):
    gpus: int
    simulated: bool
    step_ms: list[float]
    steps_per_s: float | None
    layout: str | None = None  # `status` may be newer than its server
    training: Training = Training()


class RunRow(Trend, Run):
    verdict: Verdict
    findings: list[ListedFinding]


class RunList(Push):
    runs: list[RunRow]
    counts: dict[str, int]
    matches: int
    page_size: int
    projects: list[str]


class RunChoices(Push):
    runs: list[Run]
    matches: int


class Attempt(Reply):
    number: int
    state: RunState
    world_size: int
    steps: int
    started_at: float
    heard_at: float


class Worker(Reply):
    rank: int
    condition: str | None  # "absent", an outcome, or what the witness says
    replica: int | None = None
    gpus: list[int] = []
    host: str | None = None
    phase: str | None = None  # or the user's label
    phase_s: int = 0
    step: int | None = None
    heard_at: float | None = None


class PlacedRanks(Place):
    name: str
    ranks: list[int]


class JobLayout(Reply):
    summary: str
    places: list[PlacedRanks]


class Gpu(Reply):
    host: str
    uuid: str
    index: int
    name: str | None
    memory_total_mib: float | None
    lost: bool
    simulated: bool


class RunGpu(Gpu):
    used: bool


class Facts(Reply):
    command: list[str]
    directory: str | None
    git_commit: str | None
    versions: dict[str, str]
    variables: dict[str, str]


class RunDetail(Push):
    run: Run
    verdict: Verdict
    findings: list[RunFinding]
    attempts: int
    attempt: Attempt | None
    workers: list[Worker]
    silent_after_s: int  # a worker that has not been heard for so long
    layout: JobLayout | None
    gpus: list[RunGpu]
    lost_batches: int
    restarts: list[Restart]
    failing_rules: list[str]
    charts: tuple[Chart, ...]
    series: dict[str, list[str]]  # the columns of each kind
    non_finite: dict[str, int]  # by logged name, the first such step
    training: Training
    facts: Facts | None


class UnknownRun(Push):
    run: None = None


class StackGroup(Reply):
    ranks: list[int]
    threads: list[Thread]


class Stacks(Reply):
    stacks: list[StackGroup]
    silent_ranks: list[int]
    declined_ranks: list[int]
    left_out: int


class GpuUser(RunName):
    owner: str | None
    state: RunState


class GpuFinding(Reply):
    id: str
    severity: findings.Severity
    state: Literal["open", "resolved"]
    title: str
    opened_at: float
    run_id: str
    run_name: str


class GpuFault(Reply):
    label: str
    detail: str
    weight: Tone
    at: float
    runs: list[RunName]  # that used the GPU then


class GpuConcern(Reply):
    weight: Tone
    labels: list[str]
    advice: str
    latest_at: float


class Signed(Reply):
    at: float
    by: str | None


class FleetGpu(Gpu):
    state: use.State
    seen_at: int
    is_reported: bool
    users: list[GpuUser]
    has_other_users: bool  # in projects that the viewer may not see
    readings: dict[Column, int]
    faults: list[GpuFault]
    findings: list[GpuFinding]
    concern: GpuConcern | None
    review: Signed | None


class RetiredHost(Signed):
    host: str


class Fleet(Push):
    gpus: list[FleetGpu]
    retired: list[RetiredHost]


class Spread(Reply):
    low: Values
    mean: Values
    high: Values


class Line(Spread):
    lane: str


class Band(Spread):
    lanes: int


class NonFinite(Reply):
    """A stretch of steps in which a logged value was NaN or infinite, at least at both ends."""

    time: float
    first_step: int
    last_step: int
    lanes: list[str]  # the first few
    lane_count: int


class NonFiniteValue(Reply):
    time: float
    step: int
    lane: str
    sign: int  # of an infinity; 0 for NaN


class Lines(Reply):
    lines: list[Line]
    band: Band | None
    non_finite: list[NonFinite] = []
    non_finite_values: list[NonFiniteValue] = []  # only if asked for


class Series(Reply):
    times: Values = []
    steps: list[int] | None = None
    step_ranges: list[list[int]] | None = None  # each bucket's first and last
    columns: dict[str, Lines] = {}


class MeanStep(Reply):
    ranks: int
    step_ms: float
    phases: Phases


class Bar(Reply):
    lane: str
    phases: Phases


class LatenessRow(Reply):
    first: str
    last: str
    percent: Values
    latest: list[str]


class LatenessBand(Reply):
    label: str
    rows: int  # how many of the next rows belong to it
    stage_percent: Values | None  # how much longer the whole stage works than the typical one


class Lateness(Reply):
    times: list[float]
    step_ranges: list[list[int]]
    rows: list[LatenessRow]
    bands: list[LatenessBand]
    order: Order
    orders: list[Order]  # those that this job offers


class Anatomy(Reply):
    run: RunName
    whole: MeanStep | None = None
    groups: list[Bar] = []  # the mean of each role and stage, with its name as the lane
    bars: list[Bar] = []
    replicas: list[Bar] = []
    lateness: Lateness | None = None
