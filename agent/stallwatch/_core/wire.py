"""Every message between an agent and a server, defined once.

Messages are MessagePack in binary websocket frames. Readers ignore fields they do not know, so a
field with a default can be added at any time; any other change needs a new ``PROTOCOL``.
Times named ``at_s`` are seconds on the sender's monotonic clock since it began to report.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Final, Literal

import msgspec
from msgspec import Meta

PROTOCOL = 1
# Rises with each addition that an agent may use only if the server knows it.
# 1: several processes on a connection, requests and artifacts, layouts. 2: bundles.
REVISION = BUNDLES_REVISION = 2
INGEST_PATH = "/api/v1/ingest"

MAX_MESSAGE_BYTES = 8 * 2**20
MAX_WORLD_SIZE = 2**20
MAX_COUNT = 2**52
MAX_SECONDS = 1e10
MAX_NAME_CHARS = 200
MAX_TEXT_CHARS = 64_000
MAX_LINE_CHARS = 1000
MAX_FRAMES = 200
MAX_THREADS = 128
MAX_CAUSES = 5
MAX_ROWS = 4096
MAX_COLUMNS = 256
MAX_TABLES = 1024
MAX_GROUPS = 1024
MAX_AXES = 16
MAX_REQUESTS = 5  # of each kind
MAX_PROFILE_STACKS = 512
MAX_PROFILE_FRAMES = 1024
MAX_TRACE_BYTES = 6 * 2**20
MAX_SITES = 256
MAX_HOLDERS = 8
MAX_DEVICES = 16
MAX_OUTPUT_LINES = 4096
MAX_UNSETTLED_LINES = 128
MAX_FAULTS = 256
MAX_PROCESSES = 128  # on one connection
MAX_BUNDLED = 1024  # batches in a bundle
ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}\Z"

Id = Annotated[str, Meta(pattern=ID_PATTERN)]
# PostgreSQL cannot store NUL in text.
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern=r"^[^\x00]*\Z")]
Word = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]  # never in a text column; quicker to check
Line = Annotated[str, Meta(max_length=MAX_LINE_CHARS)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Pid = Annotated[int, Meta(ge=0, lt=2**31)]
RankOffset = Annotated[int, Meta(ge=-MAX_WORLD_SIZE, le=MAX_WORLD_SIZE)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_WORLD_SIZE)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Interval = Annotated[int, Meta(ge=1, le=60)]
Mib = Annotated[float, Meta(ge=0, le=1e12)]


# mypy knows these sets. A reader takes any word, since a newer sender may know more of them.
if TYPE_CHECKING:
    from stallwatch._core.columns import SeriesKind
    from stallwatch._core.phases import Phase

    Condition = Literal["frozen", "stopped", "gone"]
    RequestKind = Literal["stacks", "profile", "trace"]  # each is a capture that only reads
    Origin = Literal["user", "library", "torch", "python", "native"]
    ThreadRole = Literal["training", "autograd", "replica", "other", "loader", "native"]
    Source = Literal["lightning", "transformers", "one_cycle", "transformers_schedule", "loader"]
else:
    SeriesKind = Condition = RequestKind = Name
    Phase = Origin = ThreadRole = Source = Word

SUSPENDED: Final = "stopped"  # as by SIGSTOP; everywhere else that word means ended on purpose


class _Message(msgspec.Struct, omit_defaults=True, gc=False):  # none is part of a cycle
    pass


class Frame(_Message):
    file: Line
    line: Count
    function: Line
    origin: Origin = "user"
    source: Line | None = None


Stack = Annotated[list[Frame], Meta(max_length=MAX_FRAMES)]  # outermost first


class Error(_Message):
    type: Line
    message: Text
    frames: Stack = []
    cause: Error | None = None

    def __post_init__(self) -> None:
        cause = self.cause
        for _ in range(MAX_CAUSES):
            cause = cause and cause.cause
        if cause is not None:
            raise ValueError(f"an error has at most {MAX_CAUSES} causes")


class Thread(_Message):
    name: Line
    frames: Stack
    role: ThreadRole = "other"
    replica: Count | None = None
    handling: Error | None = None  # the exception whose clean-up this thread is running
    path: Line | None = None  # the file that it waits for, where its stack shows a known wait
    network_mount: Name | None = None  # that file's file system, if it is remote


Threads = Annotated[list[Thread], Meta(max_length=MAX_THREADS)]


class Identity(_Message):
    """Where a process belongs. It changes when the process joins a process group."""

    run_id: Id
    name: Name
    project: Name = "default"
    owner: Name | None = None
    shared_run_id: Id | None = None  # what the job's nodes agreed on; replaces run_id
    rank: Rank = 0
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)] = 1
    node: Name | None = None
    only_launches: bool = False  # it has turned out to spawn the ranks, not to be one
    cohort: Name | None = None  # equal among the ranks that one launcher started together
    # Set where a job may have several worlds at once, each with its own rank 0. Equal within one.
    world: Id | None = None
    # How long before this process began to report its job was launched. It tells a new job from an
    # old one's restarted rank, where the id is that of a deleted run.
    launched_before_s: Seconds | None = None

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} does not fit world size {self.world_size}")


class PinnedLoader(_Message):
    """A DataLoader whose workers may all run on only one core."""

    workers: Count
    cpus: Annotated[list[Count], Meta(max_length=8)]  # that core's hyperthreads
    rank_too: bool = False  # the rank itself has no other core either


class Site(_Message):
    """Something named, and the user's line that it comes from."""

    name: Word
    frame: Frame | None = None


Sites = Annotated[list[Site], Meta(max_length=MAX_SITES)]


class Unsynced(_Message):
    """A DDP model that is trained while nothing averages its gradients."""

    model: Site  # its class, and the line that calls it
    since_step: Count
    in_no_sync: bool  # otherwise the loop calls the module inside DDP


class BatchDigest(_Message):
    """Of the model's inputs in some steps that follow each other."""

    first_step: Count
    group: Rank  # the lowest rank of its data-parallel group
    value: Count
    frame: Frame | None = None  # the line that draws the batches


class Habits(_Message):
    """What a training loop does that may be a mistake, though it raises no error."""

    unsynced: Unsynced | None = None
    same_order: Site | None = None  # the sampler, and the line that begins each epoch
    batches: BatchDigest | None = None


class NonFinite(_Message):
    """The latest spell of NaN or infinite values under one name."""

    first_step: Count
    last_step: Count
    ago_s: Seconds = 0.0  # since the last of them
    in_a_row: Count = 0  # up to now
    finite_since: Count = 0  # values after the last of them
    number: Count = 1  # among this process's spells


class Unreached(_Message):
    """Why no rank of a launcher's job reports."""

    reason: Word  # see unreached.py
    program: Name = ""


class Facts(_Message):
    """What rarely changes about a process."""

    command: list[Line] = []
    directory: Line | None = None
    git_commit: Name | None = None
    script_digest: Name | None = None  # shows an edit that was not committed
    versions: dict[Name, Name] = {}
    cpu_model: Name | None = None
    cpu_cores: Count | None = None  # that the process could run on when it began
    variables: dict[Name, Line] = {}
    gpu_uuids: list[Name] = []  # where torch holds memory; the step's own device first
    asked_gpu_uuids: list[Name] | None = None  # named by CUDA_VISIBLE_DEVICES
    replica_devices: list[Count] = []  # DataParallel's device_ids
    replica_gpu_uuids: list[Name | None] = []
    legacy_hook: Line | None = None  # a module under DataParallel with an old-style backward hook
    model_signature: Name | None = None  # equal among workers that run the same model
    shm_total_mib: float | None = None
    loader_workers: Count = 0
    pinned_loader: PinnedLoader | None = None
    launcher_id: Name | None = None  # the process id in the hello of its `stallwatch run`
    is_ray_worker: bool = False  # Ray kills those that it no longer needs, with no notice
    habits: Habits | None = None
    captures: list[RequestKind] | None = (
        None  # the requests that it answers; None if it predates them
    )
    resumed_from_step: Count | None = None  # the count in the state that it restored
    unreached: Unreached | None = None  # from a launcher


class Progress(_Message):
    """How far training has got. A loader knows only the present epoch's total."""

    source: Source
    done: Count = 0
    total: Count | None = None
    unit: Word = "steps"
    per_s: Annotated[float, Meta(ge=0, le=1e18)] | None = None  # how fast ``done`` has been rising
    epoch: Count | None = None  # from 1
    epochs: Count | None = None
    is_resumed: bool = False  # ``epoch`` leaves out those before a checkpoint
    may_end_early: bool = False


class Status(_Message):
    """Where a rank is right now; sent with every batch."""

    step: Count = 0  # steps completed
    phase: Phase = "other"
    marks: Count = 0  # phase changes so far: tells whether a Stall is still current
    phase_s: Seconds = 0.0
    since_step_s: Seconds = 0.0
    quiet_s: Seconds = 0.0  # since the last sign of life
    device_phase: Phase | None = None  # the phase whose GPU work is unfinished
    slowest_s: dict[Word, Seconds] = {}  # recent longest stay in each phase, and longest "step"
    longest_pause_s: Seconds = 0.0
    progress: Progress | None = None
    label: Name | None = None  # from stallwatch.phase()
    label_limit_s: Seconds | None = None
    stall_after_s: Seconds | None = None
    group_timeout_s: Seconds | None = None
    in_debugger: bool = False
    idle: bool = False  # between a notebook's cells or an actor's calls, or waiting for its ranks
    batches: Count = 0
    forwards: Count = 0
    backwards: Count = 0
    first_non_finite: dict[Name, Count] = {}  # logged name -> step
    non_finite: dict[Name, NonFinite] = {}  # of the losses
    has_just_resumed: bool = False  # after a suspension, of which its peers may not be back yet
    # How much of the last seconds its loader workers spent on batches, and not waiting for work.
    loader_busy_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    saved_s: Seconds = 0.0  # spent on checkpoints since the last step
    due_silence_s: Seconds = 0.0  # the length of one that keeps a schedule, and is due about now
    interval_s: Interval = 1  # until its next batch, at the latest


class Collective(_Message):
    number: Count  # position in its group's sequence
    operation: Name
    elements: Count | None = None
    done: bool = False
    peer: Rank | None = None  # of a send or a receive
    call_site: Frame | None = None
    dtype: Name | None = None
    order: Count | None = None  # among all of the rank's operations; equal within a batch
    is_unusual: bool = False  # it breaks the pattern of the rank's earlier operations
    made_in: Sites = []  # the frameworks' calls that led to it; known only with ``call_site``


class Members(_Message):
    """The global ranks of a group, in the group's own order."""

    ranks: list[Rank] = []
    # In their place where they are evenly spaced, as in a device mesh: the first, last and stride.
    span: tuple[Rank, Rank, Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]] | None = None
    description: Name | None = None  # torch's group_desc, such as mesh_tp


class Layout(_Message):
    """A rank's part in the job. It is sent again only when it changes."""

    groups: Annotated[dict[Name, Members], Meta(max_length=MAX_GROUPS)] = {}  # subgroups, by name
    coordinates: Annotated[dict[Word, Rank], Meta(max_length=MAX_AXES)] = {}  # its index, by axis
    role: Name | None = None  # in a job whose ranks have several, such as trainer and rollout
    # In a hand-written pipeline: the ranks of the previous and the next stage, less its own.
    upstream: RankOffset | None = None
    downstream: RankOffset | None = None


class Group(_Message):
    name: Name
    ranks: list[Rank] | None = None  # None for the whole world, unless it is ``in_layout``
    backend: Name | None = None
    recent: list[Collective] = []  # oldest first
    timeout_s: Seconds | None = None
    # How many sends and receives it has issued, by peer. None where they cannot be told apart.
    sent: dict[Rank, Count] | None = None
    received: dict[Rank, Count] | None = None
    in_layout: bool = False


class Child(_Message):
    pid: Pid
    state: Name
    cpu_s: float
    blocked_in: Name | None = None  # the kernel's wait channel
    thread: Thread | None = None  # of a loader worker, while its rank waits for a batch


class Stall(_Message):
    """A close look at a rank: taken when it stops making steps, or on request."""

    step: Count
    marks: Count
    threads: Threads
    groups: list[Group] = []
    children: list[Child] = []
    phase: Phase | None = None
    device_phase: Phase | None = None
    # By NCCL's counters, which go out before CUDA is asked anything; ``groups`` says more.
    has_unfinished: bool | None = None
    device_idle: bool | None = None  # the step's stream has run dry, or there is no device
    replays_graphs: bool = False  # collectives in a CUDA graph are not recorded
    synced_metrics: Sites = []  # what it has had Lightning reduce across all ranks
    has_waited_here: bool = False  # it has stood at this line before, and gone on
    children_unread: Line | None = None  # why its loader workers' stacks could not be read


class Ending(_Message):
    """How a process ended, as it saw it; for a launcher, how its command did."""

    exit_code: int | None = None
    signal: Name | None = None
    error: Error | None = None
    stopped_by: Name | None = None  # a signal from outside, or "on-hang"
    stderr_tail: Text | None = None
    last_call: Collective | None = None  # a collective on CPU tensors that never returned


class Testimony(_Message):
    """What the witness saw of a rank that cannot speak for itself."""

    condition: Condition
    for_s: Seconds = 0.0
    threads: Threads = []
    exit_code: int | None = None
    signal: Name | None = None
    oom_kills: Count | None = None  # by the kernel, on this host, in the seconds before the end
    shows_life: bool = False
    last_call: Collective | None = None  # as in an Ending
    native: Thread | None = None  # of the thread that holds the GIL
    native_unread: Line | None = None  # why that could not be read


class Gpu(_Message):
    uuid: Name
    index: Count  # as nvidia-smi shows it
    name: Name | None = None
    memory_total_mib: float | None = None
    process_mib: dict[Pid, float | None] | None = None
    mig_uuids: list[Name] = []
    lost: bool = False
    xids: list[Count] = []
    simulated: bool = False
    xid_at_s: dict[Count, Seconds] = {}  # when each last came
    lost_at_s: Seconds | None = None  # when it was last lost, even if it has answered since


class Holder(_Message):
    """GPU memory that one line allocated, or that one variable refers to."""

    held_mib: Mib
    frame: Frame | None = None
    name: Word | None = None
    grown_mib: Mib | None = None


Holders = Annotated[list[Holder], Meta(max_length=MAX_HOLDERS)]


class DeviceMemory(_Message):
    """A rank's tensors on one GPU: while they grow, or once it has run out."""

    ordinal: Count
    allocated_mib: Mib
    lines: Holders = []  # those that grew most; if it ran out, those that hold most
    unattributed_mib: Mib = 0.0  # allocated while nothing recorded, or by no line of the job's
    span_s: Seconds = 0.0  # over which the lines grew
    ran_out: bool = False  # only then is the rest known
    variables: Holders = []  # apart from the three parts below
    parameters_mib: Mib | None = None
    gradients_mib: Mib | None = None
    optimizer_mib: Mib | None = None
    before_step_mib: Mib | None = None  # in tensors, when last no activations were alive
    has_run_forward: bool = False  # in the step that failed


class Memory(_Message):
    devices: Annotated[list[DeviceMemory], Meta(max_length=MAX_DEVICES)] = []


class Table(_Message):
    """Rows of numbers for one lane (a rank, a GPU, a host) of one kind of series."""

    kind: SeriesKind
    lane: Name
    at_s: Annotated[list[Seconds], Meta(min_length=1, max_length=MAX_ROWS)]
    columns: Annotated[dict[Word, list[float | None]], Meta(min_length=1, max_length=MAX_COLUMNS)]
    steps: list[Count] | None = None  # None for a series over time

    def __post_init__(self) -> None:
        steps = self.at_s if self.steps is None else self.steps
        if {*map(len, self.columns.values()), len(steps)} != {len(self.at_s)}:
            raise ValueError("every column needs one value for each at_s")


class OutputLine(_Message):
    """A line that the process printed, or a count of lines that are not sent."""

    at_s: Annotated[float, Meta(ge=-1e9, le=1e9)]  # negative from before it began to report
    text: Line = ""
    is_stderr: bool = False
    left_out: Annotated[int, Meta(ge=0, lt=2**40)] = 0


class Request(_Message):
    """It comes with every acknowledgement for a while, and is answered once."""

    id: Id
    kind: RequestKind
    attempt: Count
    ranks: list[Rank] | None = None  # None for all of the attempt's
    steps: Count = 1  # of a trace
    before_step: Count | None = None  # a profile is to come with a baseline of the steps before it


class SampledStack(_Message):
    frames: Annotated[list[Count], Meta(max_length=MAX_FRAMES)]  # their places in the profile's
    ms: Annotated[float, Meta(ge=0, le=1e13)]
    phase: Phase = "other"


class Profile(_Message):
    """How long each stack was seen in the course of some steps."""

    steps: Count
    samples: Count
    frames: Annotated[list[Frame], Meta(max_length=MAX_PROFILE_FRAMES)] = []
    stacks: Annotated[list[SampledStack], Meta(max_length=MAX_PROFILE_STACKS)] = []


class Artifact(_Message):
    """One rank's answer to a request, with the fields of the request's kind."""

    request_id: Id
    threads: Threads = []
    profile: Profile | None = None
    loader_profile: Profile | None = None  # of all its loader workers together
    baseline: Profile | None = None
    trace: Annotated[bytes, Meta(max_length=MAX_TRACE_BYTES)] | None = None  # Chrome's, gzipped
    declined: Line | None = None  # why there is nothing else


class Hello(_Message, tag="hello"):
    protocol: int
    process_id: Id
    role: Literal["rank", "launcher"]
    identity: Identity
    host: Name
    pid: Pid
    at_s: Seconds


class Batch(_Message, tag="batch"):
    """Tables, artifacts and output are stored once, by ``seq``. Of reports, the latest wins."""

    at_s: Seconds
    seq: Count | None = None  # from 1; None for reports that overtake a backlog
    tables: Annotated[list[Table], Meta(max_length=MAX_TABLES)] = []
    identity: Identity | None = None
    facts: Facts | None = None
    status: Status | None = None
    stall: Stall | None = None
    ending: Ending | None = None
    testimony: Testimony | None = None
    gpus: list[Gpu] | None = None
    layout: Layout | None = None
    artifacts: Annotated[list[Artifact], Meta(max_length=MAX_REQUESTS)] = []
    process_id: Id | None = None  # None for the one whose hello opened the connection
    memory: Memory | None = None
    output: Annotated[list[OutputLine], Meta(max_length=MAX_OUTPUT_LINES)] = []
    # Progress bars and unended lines. From a witness, also the lines that its rank could not send.
    unsettled: Annotated[list[OutputLine], Meta(max_length=MAX_UNSETTLED_LINES)] | None = None
    seeks_ranks: bool = False  # from a launcher that knows of none so far


REPORTS = (
    "identity", "facts", "layout", "status", "stall", "ending", "testimony", "gpus", "memory",
    "unsettled",
)  # fmt: skip


class Header(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A packed row is its ``at_s``, its step if it has one, and these columns, NaN for unknown."""

    kind: SeriesKind
    has_steps: bool
    columns: Annotated[tuple[Word, ...], Meta(min_length=1, max_length=MAX_COLUMNS)]


class Bundled(_Message, array_like=True):
    batch: Batch
    # More of its tables: the number of a header, the lane, and rows of little-endian float64.
    tables: Annotated[list[tuple[Count, Word, bytes]], Meta(max_length=MAX_TABLES)]
    stall: bytes | None = None  # in its wire encoding, so that equal parts are decoded only once


class Bundle(_Message, tag="bundle"):
    """Batches of any of the connection's processes. It is answered by ``Acks``."""

    headers: list[Header]
    parts: Annotated[list[Bundled], Meta(max_length=MAX_BUNDLED)]


class Part(_Message):
    hello: Hello
    batches: list[Batch]


class Replay(_Message, tag="replay"):
    """In place of a hello and batches: a stretch of one run's past, from all of its processes."""

    protocol: int
    parts: list[Part]
    last: bool = False


class FaultQuery(_Message, tag="fault_query"):
    """In place of a hello: asks for the faults of a process's job, and is no sign of its life."""

    hello: Hello
    heard: Annotated[list[Name], Meta(max_length=MAX_FAULTS)] = []  # the findings' ids


class Fault(_Message):
    finding_id: Name  # with a suffix while a hardware fault is only a warning
    json: bytes


class Faults(_Message, tag="faults"):
    faults: list[Fault] = []
    explains_end: bool = False  # some finding says why the attempt has ended


class Welcome(_Message, tag="welcome"):
    protocol: int
    acked_seq: Count
    revision: Count = 0
    process_id: Id | None = None


class HangVerdict(_Message):
    finding_id: Name
    summary: Text


class Ack(_Message, tag="ack"):
    """Everything up to ``seq`` is committed."""

    seq: Count
    stack_requests: Count = 0  # how agents before revision 1 are asked for stacks: it rises
    hang: HangVerdict | None = None
    requests: list[Request] = []
    process_id: Id | None = None  # as in the batch
    faults: Count = 0  # rises with each that the run has, and when one turns critical
    has_ranks: bool | None = None  # for a launcher that seeks them: any heard since it began
    was_hung: bool = False  # until a moment ago, perhaps too briefly for ``hang`` to have come
    interval_s: Interval = 1  # between batches that bring no trouble; a busy server asks for more


class Acks(_Message, tag="acks"):
    acks: list[Ack]


TOKEN_REVOKED = "the token was revoked"  # the reason of a refusal, and of the close after it


class Refusal(_Message, tag="refusal"):
    reason: Text
    retry: bool = False
    process_id: Id | None = None  # only this process is refused, and the connection stays open
    deleted_ago_s: Seconds | None = None  # if its run was deleted: what is unsent can be dropped


encode = msgspec.msgpack.encode
decode_from_agent = msgspec.msgpack.Decoder(Hello | Batch | Bundle | Replay | FaultQuery).decode
decode_from_server = msgspec.msgpack.Decoder(Welcome | Ack | Acks | Faults | Refusal).decode


def clip(text: str, limit: int = MAX_NAME_CHARS) -> str:
    """Make any string fit the wire: no NUL, no lone surrogate, at most ``limit`` characters."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    return text if len(text) <= limit else text[: limit - 1] + "…"
