"""Snapshots in the shape that NCCL gives: hosts run ahead, and wait at a later `.item()`."""

import dataclasses

import msgspec
import pytest

from stallwatch._core import wire
from stallwatch_server.diagnosis.rule import Hold
from stallwatch_server.diagnosis.rules.hang import judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.snapshot import Process, Snapshot

NOW = 10_000.0
LEARNED = {"forward": 0.1, "backward": 0.2, "optimizer": 0.05, "wait": 0.1, "step": 0.4}
ITEM = wire.Frame("train.py", 90, "main", source="loss.item()")
CALL = wire.Frame("train.py", 40, "main")


def issued(*pending, done=8, name="0", ranks=None):
    """Eight gradient exchanges, then these: each an operation, or one with its size or peer."""
    recent = [wire.Collective(n, "all_reduce", 1000, done=True) for n in range(1, done + 1)]
    for number, call in enumerate(pending, done + 1):
        operation, detail = call if isinstance(call, tuple) else (call, 1000)
        extra = {"peer": detail} if operation in ("send", "recv") else {"elements": detail}
        recent.append(wire.Collective(number, operation, call_site=CALL, **extra))
    return wire.Group(name, ranks, "nccl", recent)


def rank(*groups, for_s=12, phase="other", quiet_s=None, frames=(ITEM,), error=None, **status):
    quiet_s = for_s if quiet_s is None else quiet_s
    status = {"step": 50, "slowest_s": LEARNED, "group_timeout_s": 600, **status}
    threads = [wire.Thread("main", list(frames), "training", handling=error)]
    return Process(
        heard_at=NOW,
        received_at={"status": NOW},
        facts=wire.Facts(gpu_uuids=["GPU-a"]),
        status=wire.Status(
            phase=phase, phase_s=for_s, since_step_s=for_s, quiet_s=quiet_s, **status
        ),
        stall=wire.Stall(status["step"], 0, threads, list(groups)),
    )


def waiter(for_s=12, **options):
    return rank(issued("all_reduce"), for_s=for_s, **options)


def absent(**options):
    return rank(issued(), **options)


def witnessed(condition, for_s, *frames):
    testimony = wire.Testimony(condition, for_s, [wire.Thread("main", list(frames), "training")])
    return dataclasses.replace(absent(), testimony=testimony, received_at={"testimony": NOW})


def ended(ago_s, **ending):
    return dataclasses.replace(
        absent(), ending=wire.Ending(**ending), reported_at={"ending": NOW - ago_s}
    )


def unheard(for_s):
    return dataclasses.replace(absent(), received_at={"status": NOW - for_s}, heard_at=NOW - for_s)


def with_facts(process, **facts):
    return dataclasses.replace(process, facts=wire.Facts(**facts))


def seen(process, **stall):
    return dataclasses.replace(process, stall=msgspec.structs.replace(process.stall, **stall))


def counted(group, **counts):
    return msgspec.structs.replace(group, **counts)


def evaluating(for_s):
    status = msgspec.structs.replace(absent(for_s=0).status, marks=7, since_step_s=for_s)
    return dataclasses.replace(absent(), status=status)


def in_graph(for_s):
    process = absent(for_s=for_s, device_phase="graph", slowest_s={"graph": 0.4})
    return seen(process, device_idle=False, replays_graphs=True)


def verdict(processes):
    ranks = [dataclasses.replace(p, rank=i) for i, p in enumerate(processes) if p is not None]
    return judge(Snapshot(len(processes), ranks), NOW, Thresholds())


def joining(for_s):
    return rank(phase="joining", for_s=for_s, step=0, slowest_s={})


IN_MODEL = wire.Frame("/lib/site-packages/torch/nn/modules/module.py", 1, "_call_impl", "torch")
SHUTDOWN = wire.Frame("threading.py", 1, "_shutdown", "python")
C10D = "/lib/site-packages/torch/distributed/distributed_c10d.py"
DESTROY, NEW_GROUP = (
    wire.Frame(C10D, 1, n, "torch") for n in ("destroy_process_group", "new_group")
)
PAIR = {"name": "1", "ranks": [0, 1]}
FIRST_STEP = {"step": 0, "slowest_s": {}, "phase": "backward"}
HANGS = {
    "stuck in backward": ([waiter(), absent(phase="backward"), waiter()], "stuck_rank", [1]),
    "two stuck at once": (
        [absent(phase="forward"), absent(phase="optimizer"), waiter()],
        "stuck_rank",
        [0, 1],
    ),
    "a waiter blocks in its optimizer": (
        [waiter(61, phase="optimizer"), absent(for_s=61)],
        "stuck_rank",
        [1],
    ),
    "the very first step": (
        [waiter(61, **FIRST_STEP), absent(for_s=61, **FIRST_STEP)],
        "stuck_rank",
        [1],
    ),
    "a kernel never ends": (
        [waiter(device_phase="wait"), waiter(device_phase="forward")],
        "stuck_rank",
        [1],
    ),
    "a chain through a subgroup": (
        [rank(issued(), issued("all_gather", **PAIR)), absent(phase="forward"), waiter()],
        "stuck_rank",
        [1],
    ),
    "a stuck loader": ([waiter(61), absent(phase="data", for_s=61)], "data_loader", [1]),
    "another operation": (
        [waiter(), waiter(), rank(issued("all_reduce_barrier"))],
        "collective_mismatch",
        [2],
    ),
    "another size": (
        [rank(issued(("all_reduce", 1))), waiter(), waiter()],
        "collective_mismatch",
        [0],
    ),
    "two ranks, one off the pattern": (
        [rank(issued("broadcast")), waiter()],
        "collective_mismatch",
        [0],
    ),
    "two ranks, both off it": (
        [rank(issued("broadcast")), rank(issued("gather"))],
        "collective_mismatch",
        [],
    ),
    "groups in another order": (
        [
            rank(issued(), issued("all_gather", done=0, **PAIR)),
            rank(issued("all_reduce"), issued(done=0, **PAIR)),
        ],
        "collective_mismatch",
        [0],
    ),
    "one rank makes a group": (
        [absent(phase="joining", for_s=61), waiter(61)],
        "collective_mismatch",
        [0],
    ),
    "both receive": (
        [rank(issued(("recv", 1))), rank(issued(("recv", 0))), waiter()],
        "collective_mismatch",
        [0, 1],
    ),
    "a chain of sends and receives": (
        [rank(issued(("send", 1))), rank(issued(("recv", 2))), absent(phase="forward")],
        "stuck_rank",
        [2],
    ),
    "a batch's peer that has done its part is not waited for": (
        [
            rank(counted(issued(("send", 1), ("recv", 2)), sent={1: 6}, received={2: 6})),
            rank(counted(issued(), received={0: 6}), phase="forward"),
            rank(counted(issued(), sent={0: 5}), phase="forward"),
        ],
        "stuck_rank",
        [2],
    ),
    "a stage sticks with its next receive posted": (
        [
            rank(issued(("recv", 1))),
            seen(rank(issued(("recv", 0)), phase="forward"), device_idle=True),
        ],
        "stuck_rank",
        [1],
    ),
    "a stage's kernel never ends": (
        [
            rank(issued(("recv", 1)), device_phase="wait"),
            rank(issued(("send", 0)), device_phase="forward"),
        ],
        "stuck_rank",
        [1],
    ),
    **{
        f"another size in {operation}": (
            [rank(issued((operation, size))) for size in (8, 5, 8)],
            "collective_mismatch",
            [1],
        )
        for operation in ("all_gather", "_all_gather_base", "reduce_scatter_tensor_coalesced")
    },
    **{
        f"all are in {operation}, whose arguments are not recorded": (
            [rank(issued(operation), for_s=31)] * 2,
            "unknown",
            [],
        )
        for operation in ("all_to_all", "broadcast")
    },
    "no GPU is seen to reach the collective": (
        [waiter(31, device_phase="forward")] * 2,
        "unknown",
        [],
    ),
    "all make a subgroup": (
        [rank(phase="joining", for_s=61, frames=[NEW_GROUP])] * 2,
        "unknown",
        [],
    ),
    "a short timeout": (
        [waiter(16, group_timeout_s=30), absent(for_s=16, group_timeout_s=30)],
        "stuck_rank",
        [1],
    ),
    "a peer waits with the GIL held": (
        [witnessed("frozen", 11, CALL, IN_MODEL), absent(phase="backward")],
        "stuck_rank",
        [1],
    ),
    "all hold the GIL": ([witnessed("frozen", 61, CALL, IN_MODEL)] * 2, "unknown", []),
    "a rank goes to destroy the group": (
        [waiter(), rank(issued(), frames=[CALL, DESTROY]), waiter()],
        "collective_mismatch",
        [1],
    ),
    "peers wait in a CUDA graph": (
        [in_graph(61), seen(absent(for_s=61), device_idle=True, replays_graphs=True), in_graph(61)],
        "stuck_rank",
        [1],
    ),
    "all are in a CUDA graph": ([in_graph(61), in_graph(61)], "unknown", []),
    "a hidden exception": (
        [waiter(), rank(issued("barrier"), error=wire.Error("KeyError", "x", [CALL]))],
        "hidden_exception",
        [1],
    ),
    "a rank left": ([waiter(), ended(11)], "rank_missing", [1]),
    "a thread outlives its script": ([waiter(), absent(frames=[SHUTDOWN])], "rank_missing", [1]),
    "a rank crashed long ago": ([waiter(61), ended(61, exit_code=1)], "rank_missing", [1]),
    "a node vanished": ([waiter(61), unheard(61)], "rank_missing", [1]),
    "a rank never started": ([joining(61), None], "rank_missing", [1]),
    "a rank never joined": ([joining(61), rank(for_s=61, step=0)], "rank_missing", [1]),
    "stopped": ([waiter(), witnessed("stopped", 11)], "frozen", [1]),
    "the GIL is held in forward": (
        [waiter(), witnessed("frozen", 11, CALL, IN_MODEL)],
        "frozen",
        [1],
    ),
    "all agree": ([waiter(31), waiter(31)], "transport", []),
    "a send meets its receive": (
        [rank(issued(("send", 1)), for_s=31), rank(issued(("recv", 0)), for_s=31)],
        "transport",
        [],
    ),
    "a receive is larger than its send was": (
        [
            rank(counted(issued("all_reduce"), sent={1: 1}), for_s=31),
            rank(counted(issued(("recv", 0)), received={0: 1}), for_s=31),
        ],
        "unknown",
        [],
    ),
    "all are joining": ([joining(61), joining(61)], "transport", []),
    "no flight recorder": ([rank(for_s=61), rank(for_s=61, phase="optimizer")], "unknown", []),
    "blocking launches": (
        [
            with_facts(
                rank(phase="backward"),
                replica_devices=[0, 1],
                variables={"CUDA_LAUNCH_BLOCKING": "1"},
            )
        ],
        "launch_blocking",
        [0],
    ),
}
QUIET = {
    "healthy": [rank(for_s=0.1), rank(for_s=0.1)],
    "a short stall": [waiter(9), absent(phase="backward", for_s=9)],
    "a short mismatch": [waiter(5), rank(issued("barrier"), for_s=5)],
    "a slow backward": [waiter(40), absent(phase="backward", for_s=40, slowest_s={"backward": 5})],
    "a checkpoint": [waiter(200), absent(for_s=200, quiet_s=0)],
    "a compilation in forward": [waiter(200), absent(phase="forward", for_s=200, quiet_s=0)],
    "a silent upload": [waiter(50), absent(for_s=50)],
    "a pause like an earlier one": [waiter(100), absent(for_s=100, longest_pause_s=50)],
    "the user's own limit": [waiter(200), absent(for_s=200, label="upload", label_limit_s=900)],
    "a debugger": [waiter(200), absent(phase="forward", for_s=200, in_debugger=True)],
    "polling while rank 0 prepares": [absent(for_s=200, quiet_s=0), absent(for_s=200)],
    "a notebook between cells": [rank(for_s=9000, idle=True)],
    "unpickling holds the GIL": [waiter(30), witnessed("frozen", 30, CALL)],
    "gathers of unlike sizes": [rank(issued(("all_to_all", 1))), rank(issued(("all_to_all", 2)))],
    "a long evaluation": [
        dataclasses.replace(rank(), status=wire.Status(step=5, since_step_s=9000))
    ],
    "a checkpoint, while a peer holds the GIL": [
        witnessed("frozen", 200, CALL, IN_MODEL),
        absent(for_s=200, quiet_s=0),
    ],
    "a checkpoint, while a peer waits to leave": [
        absent(for_s=200, frames=[CALL, DESTROY]),
        absent(for_s=200, quiet_s=0),
    ],
    "a short timeout, and nobody waits": [absent(for_s=20, group_timeout_s=30)] * 2,
    "a phase that always takes over half the timeout": [
        waiter(20, group_timeout_s=30),
        absent(phase="backward", for_s=20, group_timeout_s=30, slowest_s={"backward": 20}),
    ],
    "the GPUs work on a first step of minutes": [
        waiter(200, step=1, slowest_s={}, device_phase="backward")
    ]
    * 2,
    "an evaluation, while a peer holds the GIL": [
        witnessed("frozen", 70, CALL),
        evaluating(70),
    ],
    "an evaluation, while a peer waits in a CUDA graph": [
        seen(absent(for_s=70, phase="graph", device_phase="graph"), replays_graphs=True),
        evaluating(70),
    ],
    "a last evaluation, while a peer waits to leave": [
        absent(for_s=900, frames=[CALL, DESTROY]),
        evaluating(900),
    ],
    "a suspended job, one of whose witnesses has spoken": [witnessed("stopped", 11), unheard(4.9)],
    "a resumed job, one of whose ranks has spoken": [
        witnessed("stopped", 900),
        waiter(900, has_just_resumed=True),
    ],
    "all have finished": [ended(100), ended(100)],
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_one_finding_that_names_only_the_culprits(name):
    processes, cause, culprits = HANGS[name]
    [hang] = verdict(processes)
    assert (hang.kind, hang.cause, hang.severity) == ("hang", cause, "critical"), hang.title
    assert [suspect.rank for suspect in hang.suspects] == culprits
    assert not set(hang.evidence["waiting_ranks"]) & set(culprits)


@pytest.mark.parametrize(
    ("name", "waits"),
    [
        ("a kernel never ends", [([0], [1])]),
        ("a stage sticks with its next receive posted", [([0], [1])]),
        ("groups in another order", [([0], [1]), ([1], [0])]),
        ("both receive", [([0], [1]), ([1], [0]), ([2], [0, 1])]),
        ("a send meets its receive", [([0], []), ([1], [])]),
    ],
)
def test_the_waits_end_at_the_culprit_and_circle_only_in_a_deadlock(name, waits):
    [hang] = verdict(HANGS[name][0])
    assert [(wait["ranks"], wait["for_ranks"]) for wait in hang.evidence["waits"]] == waits


@pytest.mark.parametrize("name", QUIET)
def test_no_alarm(name):
    assert [found.title for found in verdict(QUIET[name]) if found.severity != "info"] == []


@pytest.mark.parametrize(
    "processes", [[unheard(20)], [waiter(20), unheard(20)], [waiter(20), ended(20, exit_code=1)]]
)
def test_missing_data_resolves_nothing(processes):
    assert verdict(processes) is None


def test_suspending_a_whole_job_neither_makes_a_hang_nor_mends_one():
    assert verdict([witnessed("stopped", 900), witnessed("stopped", 900)]) == [
        Hold(),
        Hold("pause"),
    ]


def test_a_pause_becomes_a_warning_at_half_the_groups_timeout():
    [short], [long] = (verdict([waiter(s), absent(for_s=s, quiet_s=0)]) for s in (299, 301))
    assert [(f.kind, f.severity) for f in (short, long)] == [
        ("pause", "info"),
        ("pause", "warning"),
    ]


def test_a_call_that_the_host_has_left_has_no_line_until_its_own_is_known():
    group = issued("broadcast")
    group.recent[-1].call_site = None
    for left in ({"device_phase": "wait"}, {"phase": "wait", "frames": [CALL, DESTROY]}):
        [hang] = verdict([waiter(), waiter(), rank(group, **left)])
        assert ([suspect.rank for suspect in hang.suspects], hang.location) == ([2], None)


def test_a_mismatch_among_many_shows_the_call_and_not_where_the_host_waits():
    [hang] = verdict([waiter()] * 1023 + [rank(issued("broadcast"), step=49)])
    assert hang.title == "Rank 1023 is in broadcast while ranks 0-1022 are in all_reduce"
    assert hang.location.line == CALL.line
    assert [len(side["ranks"]) for side in hang.evidence["sides"]] == [1, 1023]
    assert [len(stack["ranks"]) for stack in hang.evidence["stacks"]] == [1, 1023]
    assert [count["steps"] for count in hang.evidence["counts"]] == [50, 49]


def test_a_gpu_that_never_finishes_what_its_peers_have_is_named_with_its_place():
    def stages(for_s):
        ahead = [rank(issued("all_reduce", done=20), for_s=for_s) for _ in range(2)]
        behind = rank(issued(*["all_reduce"] * 13), for_s=for_s)
        layout = wire.Layout(coordinates={"tensor": 2})
        return [dataclasses.replace(p, layout=layout) for p in (*ahead, behind)]

    assert not [finding for finding in verdict(stages(5)) if finding.kind == "hang"]
    most_unfinished = [stages(40)[0], *[stages(40)[2]] * 3]
    assert [finding.suspects for finding in verdict(most_unfinished)] == [[]]
    [hang] = verdict(stages(12))
    assert hang.title == (
        "The GPU of rank 2 has not finished all_reduce, although the other ranks have "
        "(tensor rank 2)"
    )
    assert (hang.location.line, hang.evidence["waiting_ranks"]) == (CALL.line, [0, 1])
