"""Many small runs, very large ones, and one run on two servers."""

import threading

import numpy as np
import pytest
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch_server import clock
from stallwatch_server.store import folding, schema
from stallwatch_server.store.ingest import batches
from stallwatch_server.store.purge import Purge
from stallwatch_server.store.records import deletion, runs
from stallwatch_server.store.records.snapshots import load_snapshot
from stallwatch_server.store.series import charts, rollups
from stallwatch_server.store.series.writing import CROWD_ATTEMPTS
from support.agents import step_table
from support.storage import Store, delivery

COLUMNS = ["step_ms", "time", "late_ms"]


def count(store, table):
    return store.read(lambda c: c.scalar(sa.select(sa.func.count()).select_from(table)))


def second(number):
    steps = range(100 * number + 1, 100 * number + 101)
    columns = {"step_ms": [0.1 * step for step in steps]} | (
        {"late_ms": [1e300] * 100} if number else {}
    )
    reading = wire.Table("process", "0", [number], {"rss_mib": [number + 0.1]})
    return wire.Batch(number, number + 1, [step_table(0, steps, **columns), reading])


def in_a_crowd(store, seconds, at=0):
    keys = [store.join(f"run-{number}") for number in range(CROWD_ATTEMPTS)]
    for number in seconds:
        store.writer.store(*(delivery(key, second(number), at) for key in keys)).result()
    return keys


def all_that_is_read(store, run_id):
    def read(connection):
        source, rows, x = store.series(run_id), [], 0
        while found := charts.next_rows(connection, source, COLUMNS, x):
            rows, x = [*rows, *charts.in_order(found[0], source)], found[1]
        attempt = runs.attempts_of(connection, store.run(run_id).key)[0]
        windows = load_snapshot(connection, attempt, []).windows
        drawn = [charts.downsample(connection, source, ["step_ms"], points) for points in (3, 999)]
        return (
            [[x, *values] for x, _, values in rows],
            *(chart.columns["step_ms"].cells for chart in drawn),
            windows["steps"].column("step_ms")[:, -256:],
            windows["process"].column("rss_mib"),
        )

    return store.read(read)


def test_rows_in_parcels_read_as_those_in_chunks_do(store):
    alone, keys = store.join("alone"), in_a_crowd(store, [])
    for number in range(4):
        store.writer.store(delivery(alone, second(number))).result()
        store.writer.store(*(delivery(key, second(number)) for key in keys)).result()
        assert count(store, schema.parcels) >= CROWD_ATTEMPTS
        if number % 2:
            store.fold()
            assert count(store, schema.parcels) == 0
        for found, expected in zip(
            *(all_that_is_read(store, n) for n in ("run-3", "alone")), strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_parcels_are_folded_once_they_have_waited(store, monkeypatch):
    monkeypatch.setattr(folding, "REST_S", 0)
    in_a_crowd(store, range(3), at=(now := clock.now()))
    folder = folding.Folder(store.database, store.writer)
    for waited_s, left in ((0, 3 * CROWD_ATTEMPTS), (folding.PARCEL_WAIT_S, 0)):
        monkeypatch.setattr(clock, "now", lambda at=now + waited_s: at)
        while folder.fold_slice():
            pass
        assert count(store, schema.parcels) == left
    assert (count(store, schema.unfolded_chunks), store.series("run-0").folded_extent) == (
        0,
        (1, 300),
    )


def test_parcels_follow_a_rank_to_its_job_and_go_with_a_deleted_run(store):
    keys = in_a_crowd(store, range(2))
    store.send(keys[0], identity=wire.Identity("run-0", "run-0", shared_run_id="job"))
    assert len(all_that_is_read(store, "job")[0]) == 200
    store.write(deletion.delete_run, store.run("run-1").key, 0)
    purge = Purge(store.database, store.writer)
    while purge.remove_slice():
        pass
    assert count(store, schema.parcels) == 2 * (CROWD_ATTEMPTS - 2)


def test_a_fold_that_another_has_overtaken_loses_nothing(store):
    key = store.join()
    for step in (1, 2):
        store.send(key, step_table(0, [step]))
    queued = store.read(rollups.queued_chunks, 9)
    for folded in [store.read(rollups.work_out, [chunk.key])[0] for chunk in queued] * 2:
        store.write(rollups.save, queued[0].attempt_key, folded)
    chart = store.read(charts.downsample, store.series(), ["step_ms"], 1, 0, 15)
    stored = store.read(rollups.read_buckets, store.series(), ["step_ms"], 0, 16, 1)["step_ms"]
    assert stored.total.sum() == chart.columns["step_ms"].total.sum() == 30


def test_a_very_large_jobs_readings_fill_the_seconds_between_them(store):
    key = store.join(world_size=2048)
    store.send(key, wire.Table("gpu", "a", [3.5, 7.5, 15.5], {"power_w": [1.0, 2.0, 4.0]}))

    def read(connection):
        [attempt] = runs.attempts_of(connection, store.run().key)
        return load_snapshot(connection, attempt, []).windows["gpu"]

    window, power_w = store.read(read), np.repeat([1, 2, np.nan, 4], 4)
    np.testing.assert_array_equal(window.x, range(16))
    np.testing.assert_array_equal(window.column("power_w"), [power_w])
    for count in (1, 10, 99):
        np.testing.assert_array_equal(window.last("power_w", count), [power_w[-count:]])
    np.testing.assert_array_equal(window.last("temperature_c", 2), [[np.nan] * 2])


def test_steps_that_were_not_split_count_in_the_proportions_of_those_that_were(store):
    key = store.join()
    for step in range(1, 57):
        split = {"forward_ms": [2.0], "backward_ms": [5.0], "wait_ms": [3.0]}
        store.send(key, step_table(0, [step], **({"unsplit_ms": [10.0]} if step % 7 else split)))
    for points in (1, 999):
        chart = store.read(charts.downsample, store.series(), ["wait_ms"], points, 7, 55)
        wait = chart.columns["wait_ms"]
        assert list(chart.columns) == ["wait_ms"]
        assert wait.count.sum() >= 49
        np.testing.assert_allclose(charts.means(wait), 3)


def test_the_newest_point_of_a_chart_is_drawn_at_its_newest_row(store):
    store.send(store.join(at=1000), step_table(0, range(1, 100)))
    [attempt] = store.read(runs.attempts_of, store.run().key)
    reading = store.read(charts.read_span, attempt.key, "steps", ["step_ms"], charts.Span(), 2)
    assert reading.times.tolist() == [1032, 1099]


@pytest.fixture
def two_servers(postgres, cleanup):
    url = postgres.empty_database()
    return [cleanup(Store(url)) for _ in range(2)]


def test_a_server_stores_its_ranks_of_a_run_while_another_is_at_it(two_servers, monkeypatch):
    first, other = two_servers
    keys = [first.join("run", rank, 2) for rank in range(2)]
    for rank, store in enumerate(two_servers):
        store.send(keys[rank], step_table(rank, [1]))
    has_rows, may_finish, write_progress = (
        threading.Event(),
        threading.Event(),
        batches.write_progress,
    )

    def slowly(connection, senders):
        if senders[0].key == keys[0]:
            has_rows.set()
            may_finish.wait()
        write_progress(connection, senders)

    monkeypatch.setattr(batches, "write_progress", slowly)
    held, passing = (wire.Batch(2, 2, [step_table(rank, [2])]) for rank in range(2))
    slow = first.writer.store(delivery(keys[0], held))
    try:
        assert has_rows.wait(30)
        assert other.writer.store(delivery(keys[1], passing)).result(30)[0].seq == 2
    finally:
        may_finish.set()
    assert slow.result()[0].seq == 2


def test_two_servers_write_and_fold_the_same_runs_without_a_deadlock(two_servers, monkeypatch):
    monkeypatch.setattr(folding, "REST_S", 0)
    monkeypatch.setattr(folding, "SHARE", 1e9)
    names, failures = ("a", "b", "c"), []
    keys = [[two_servers[0].join(name, rank, 2) for name in names] for rank in range(2)]

    def work(rank):
        store = two_servers[rank]
        sa.event.listen(store.database._write_engine, "handle_error", failures.append)
        folder = folding.Folder(store.database, store.writer)
        for seq in range(1, 41):
            table = step_table(rank, [seq], step_ms=[1.0], **{f"column {rank} {seq % 9}": [1.0]})
            batch = wire.Batch(seq, seq, [table], output=[wire.OutputLine(seq, f"step {seq}")])
            store.writer.store(
                *(delivery(key, batch) for key in keys[rank][:: 1 - 2 * rank])
            ).result()
            folder.fold_slice()

    threads = [threading.Thread(target=work, args=[rank]) for rank in range(2)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    (store := two_servers[0]).fold()
    assert not failures
    for name in names:
        stored = store.read(rollups.read_buckets, store.series(name), ["step_ms"], 0, 64, 1)
        assert stored["step_ms"].count.tolist() == [[40, 40]]
