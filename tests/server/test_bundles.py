"""A bundle stores what its batches would have stored one by one."""

import math
import struct

import pytest

from stallwatch._core import wire
from stallwatch._core.bundles import Bundler
from stallwatch_server import services
from stallwatch_server.store.stalls import decode_stall
from support.agents import agent, hello, step_table

FRAME = wire.Frame("train.py", 9, "main")
STEPS = wire.Header("steps", True, ("step_ms",))


def batch(greeting, seq):
    rank = greeting.identity.rank
    tables = [
        step_table(rank, [seq], step_ms=[10.0 + rank], data_ms=[None if seq == 2 else 1.5]),
        wire.Table("logged", str(rank), [seq], {"loss": [(1.0, None, math.nan)[seq - 1]]}, [seq]),
    ]
    return wire.Batch(seq, seq, tables, status=wire.Status(seq), process_id=greeting.process_id)


def bundle(*batches):
    bundler = Bundler()
    for one in batches:
        bundler.add(one)
    return bundler.bundle()


def test_it_stores_the_same_once_and_is_acknowledged_as_a_whole(server):
    stored = {}
    for name in ("bundled", "single"):
        ranks = [hello(name, rank, 2) for rank in range(2)]
        with agent(server, ranks[0]) as host:
            host.ask(ranks[1])
            for seqs in ((1, 2), (2, 3)):
                batches = [batch(rank, seq) for seq in seqs for rank in ranks]
                if name == "single":
                    assert [host.ask(one).process_id for one in batches]
                else:
                    acks = host.ask(bundle(*batches)).acks
                    assert [(a.process_id, a.seq) for a in acks] == [
                        (rank.process_id, seqs[-1]) for rank in ranks
                    ]
        loss = server.get(f"/api/ui/runs/{name}/series/logged", column="loss")["columns"]["loss"]
        stored[name] = (
            [(r["rank"], r["step"], r["step_ms"], r["data_ms"]) for r in server.steps(name)],
            loss["lines"],
            [(mark["first_step"], mark["lanes"]) for mark in loss["non_finite"]],
        )
    assert stored["bundled"] == stored["single"]
    assert (len(stored["bundled"][0]), stored["bundled"][2]) == (6, [(3, ["0", "1"])])


def test_a_deleted_process_in_it_costs_the_others_nothing(server):
    kept, deleted = hello("kept-in-bundle"), hello("deleted-in-bundle")
    with agent(server, kept) as host:
        host.ask(deleted)
        server.http.delete("/api/v1/runs/deleted-in-bundle").raise_for_status()
        assert host.ask(bundle(batch(deleted, 1), batch(kept, 1))).process_id == deleted.process_id
        [ack] = wire.decode_from_server(host.connection.recv(30)).acks
    assert (ack.process_id, len(server.steps("kept-in-bundle"))) == (kept.process_id, 1)


@pytest.mark.parametrize(
    ("table", "stall", "reason"),
    [
        ((1, "0", struct.pack("<3d", 1, 1, 1)), None, "needs a header"),
        ((0, "0", struct.pack("<2d", 1, 1)), None, "whole rows"),
        ((0, "0", b""), None, "whole rows"),
        ((0, "0", struct.pack("<3d", math.nan, 1, 1)), None, "out of range"),
        ((0, "0", struct.pack("<3d", 1, -1, 1)), None, "out of range"),
        ((0, "0", struct.pack("<3d", 1, math.inf, 1)), None, "out of range"),
        ((0, "\0", struct.pack("<3d", 1, 1, 1)), None, "NUL"),
        ((0, "0", struct.pack("<3d", 1, 1, 1)), b"\xc1", "malformed"),
        ((0, "0", struct.pack("<3d", 1, 1, 1)), wire.encode({"step": 1}), "malformed"),
    ],
)
def test_a_malformed_one_is_refused_with_the_reason(server, table, stall, reason):
    with agent(server, greeting := hello(f"malformed-{hello('a').process_id}")) as host:
        refusal = host.ask(wire.Bundle([STEPS], [wire.Bundled(wire.Batch(1, 1), [table], stall)]))
    assert (reason in refusal.reason, refusal.retry) == (True, False)
    assert server.steps(greeting.identity.run_id) == []


def test_stalls_come_back_as_they_were_and_share_what_is_equal():
    threads = [wire.Thread("MainThread", [FRAME], "training")]
    groups = [wire.Group("0", recent=[wire.Collective(1, "all_reduce")])]
    stalls = [wire.Stall(1, 5, threads, groups, [wire.Child(pid, "S", 1.0)]) for pid in (7, 8)]
    stalls.append(wire.Stall(1, 5, []))
    decoded = [decode_stall(wire.encode(stall)) for stall in stalls]
    assert decoded == stalls
    assert decoded[0].groups is decoded[1].groups


@pytest.mark.parametrize(
    ("sockets", "agents", "no_contact_after", "interval_s"),
    [
        (9, 9, 15, 1),
        (64, 512, 15, 1),
        (128, 1024, 15, 2),
        (1024, 8192, 15, 4),
        (2048, 16384, 15, 8),
        (2048, 16384, 9, 3),
        (999, 999, 4, 1),
    ],
)
def test_only_a_crowded_server_asks_for_fewer_batches(
    sockets, agents, no_contact_after, interval_s
):
    settings = type("Settings", (), {"no_contact_after": no_contact_after})
    server = services.Services(settings, *[None] * 5)
    server.agent_sockets, server.connected_agents = sockets, agents
    assert server.batch_interval_s == interval_s
