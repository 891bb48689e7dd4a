"""Ranks' output in the database."""

import pytest
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server.store import schema
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.output import removal
from stallwatch_server.store.output.reading import OutputReader, Selection
from stallwatch_server.store.purge import Purge
from stallwatch_server.store.records import deletion, runs
from stallwatch_server.store.series import retention
from support.agents import hello
from support.storage import delivery

END_US = 2**53


def printed(*pairs):
    return [wire.OutputLine(at_s, text) for at_s, text in pairs]


def reader(store, connection, run_id="run", attempt=-1, **selection):
    key = runs.attempts_of(connection, store.run(run_id).key)[attempt].key
    return OutputReader(connection, Selection(key, **selection))


def shown(store, **selection):
    with store.database.read() as connection:
        lines, _ = reader(store, connection, **selection).before(END_US, 10_000)
    return [(line.content.text, *line.ranks) for line in lines]


def count_rows(store, table):
    return store.read(lambda c: c.scalar(sa.select(sa.func.count()).select_from(table)))


def test_equal_lines_fold_across_ranks_and_each_rank_keeps_its_own_order(store):
    keys = [store.join(rank=rank, world_size=3) for rank in range(3)]
    store.send(keys[0], output=printed((-2, "start"), (1, "tick"), (2, "tick"), (3, "100%_\0")))
    store.send(keys[1], output=printed((-1, "start"), (4, "Own"), (5, "tick"), (6, "tick")))
    late = wire.Batch(30, 1000, output=printed((-3, "start"), (30, "tick")))
    for _ in range(2):  # as after a reconnect
        store.writer.store(delivery(keys[2], late)).result()
    ticks = [("tick", 0, 1)] * 2
    assert shown(store) == [("start", 0, 1, 2), *ticks, ("100%_", 0), ("Own", 1), ("tick", 2)]
    assert shown(store, rank=1) == [("start", 1), ("Own", 1), ("tick", 1), ("tick", 1)]
    assert shown(store, search="oWN") == [("Own", 1)]
    assert shown(store, search="%") == shown(store, search="_") == [("100%_", 0)]
    assert shown(store, rank=7) == []
    store.send(store.join(world_size=3, at=100), output=printed((1, "start")))
    assert (shown(store), len(shown(store, attempt=0))) == ([("start", 0)], 6)


@pytest.mark.parametrize("rank", [None, 1])
def test_paging_either_way_meets_every_line_once(store, rank):
    first, second = (store.join(rank=rank, world_size=2, at=100) for rank in range(2))
    store.send(first, output=printed(*((n, f"all {n}") for n in range(40))))
    own = [(n + 7.5, f"all {n}") for n in range(40)] + [(n, f"own {n}") for n in range(40)]
    store.send(second, output=printed(*own), unsettled=printed((20.2, "bar")))
    with store.database.read() as connection:
        pages = reader(store, connection, rank=rank)
        whole, _ = pages.before(END_US, 1000)
        backwards, has_more = pages.before(END_US, 7)
        while has_more:
            lines, has_more = pages.before(backwards[0].at_us, 7)
            backwards[:0] = lines
        forwards, has_more = pages.starting(0, 7)
        while has_more:
            lines, has_more = pages.starting(forwards[-1].at_us + 1, 7)
            forwards += lines
    assert len(whole) == 81
    assert sorted(backwards) == sorted(forwards) == sorted(whole)
    assert [line.at_us for line in forwards] == sorted(line.at_us for line in whole)


def test_hundreds_of_ranks_take_one_row_for_a_line_and_one_line_for_their_bars(store):
    with store.database.write() as connection:
        keys = [register(connection, hello("run", r, 200), 0)[0] for r in range(200)]
    lines = printed(*((n, f"step {n % 5}") for n in range(20)))
    batches = [wire.Batch(1, 1, output=lines, unsettled=printed((30, f"{k} it/s"))) for k in keys]
    for half in (slice(100), slice(100, None)):
        store.writer.store(*map(delivery, keys[half], batches[half])).result()
    assert count_rows(store, schema.output_lines) == 20
    assert shown(store)[:-1] == [(line.text, *range(200)) for line in lines]
    with store.database.read() as connection:
        [bar], _ = reader(store, connection).before(END_US, 1)
    assert (bar.ranks, bar.alike) == ([0], 199)
    assert shown(store, rank=7)[-1] == (f"{keys[7]} it/s", 7)


def test_a_nodes_first_lines_follow_it_into_the_jobs_run(store):
    keys = [store.join("run" if rank < 1 else "node", rank, 3) for rank in range(3)]
    for rank, key in enumerate(keys):
        store.send(key, output=printed((1, "config"), (2 + rank, f"rank {rank}")))
    who = wire.Identity("node", "node", shared_run_id="run", rank=1, world_size=3)
    store.send(keys[1], identity=who)
    assert shown(store) == [("config", 0, 1, 2), ("rank 0", 0), ("rank 1", 1), ("rank 2", 2)]
    assert count_rows(store, schema.output_lines) == 4


def test_output_is_bounded_expires_and_goes_with_its_run(store, monkeypatch):
    monkeypatch.setattr(removal, "MAX_ATTEMPT_BYTES", 20_000)
    monkeypatch.setattr(removal, "SLICE_LINES", 10)
    for at, run_id in enumerate(("old", "middle", "run")):
        lines = printed(*((n, f"é {n}") for n in range(500)))
        store.send(store.join(run_id), at=100 * at, output=lines, unsettled=printed((501, "bar")))
    kept = shown(store)
    assert 100 < len(kept) < 200
    assert kept[-2:] == [("é 499", 0), ("bar", 0)]
    assert 55_000 < store.read(retention.stored_bytes) <= 60_000

    def trim(raw_s, size_bytes):
        while store.write(retention.trim, retention.Limits(raw_s, 1e9, size_bytes), 200):
            pass
        return [len(shown(store, run_id=run_id)) for run_id in ("old", "middle", "run")]

    assert trim(150, 1e9) == [0, len(kept), len(kept)]
    _, middle, newest = trim(150, 30_000 / retention.OUTPUT_SHARE)
    assert 0 < middle < newest == len(kept)
    store.write(deletion.delete_run, store.run().key, 300)
    purge = Purge(store.database, store.writer)
    while purge.remove_slice():
        pass
    store.write(lambda connection: connection.execute(schema.runs.delete()))
    assert count_rows(store, schema.output_lines) == count_rows(store, schema.output_totals) == 0
