import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from stallwatch._core import wire
from stallwatch_server.store import sqlite_setup
from stallwatch_server.store.database import Database, DatabaseError, RefusedError
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.records import findings, runs
from stallwatch_server.store.schema import metadata
from stallwatch_server.store.series import retention, rollups
from stallwatch_server.store.series.charts import downsample, in_order
from stallwatch_server.store.series.chunks import read_rows
from support.agents import hello, step_table
from support.storage import Store, delivery


def test_the_migrations_build_the_schema(store):
    assert store.read(lambda c: compare_metadata(MigrationContext.configure(c), metadata)) == []


def test_a_newer_database_is_refused(store):
    store.write(lambda c: c.execute(sa.text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(DatabaseError, match="newer Stallwatch"):
        Database(store.url)
    assert store.read(lambda c: MigrationContext.configure(c).get_current_revision()) == "9999"


def test_a_newer_file_keeps_every_byte(tmp_path, cleanup):
    file = tmp_path / "future.db"
    cleanup(sqlite3.connect(file)).executescript(
        "CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('9999')"
    )
    before = file.read_bytes()
    with pytest.raises(DatabaseError, match="newer Stallwatch"):
        Database(f"sqlite:///{file}")
    assert file.read_bytes() == before


@pytest.fixture
def contested(tmp_path, cleanup, monkeypatch):
    """A new file that a second server locks for the first few tries to switch it to WAL."""

    def contest(tries):
        other = cleanup(sqlite3.connect(tmp_path / "new.db", isolation_level=None))
        configure, count = sqlite_setup._on_connect, itertools.count()

        def interfere(statement):
            if "journal_mode=WAL" in statement:
                other.rollback()
                if next(count) < tries:
                    other.execute("BEGIN IMMEDIATE")

        def traced(connection, record):
            configure(connection, record)
            connection.set_trace_callback(interfere)

        monkeypatch.setattr(sqlite_setup, "_on_connect", traced)
        return f"sqlite:///{tmp_path}/new.db"

    return contest


def test_a_server_waits_for_another_that_opens_the_same_new_file(contested, cleanup):
    with cleanup(Database(contested(tries=3))).read() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_a_new_file_that_stays_locked_gets_a_clear_error(contested, monkeypatch):
    monkeypatch.setattr(sqlite_setup, "_LOCK_WAIT_S", 0)
    with pytest.raises(DatabaseError, match=r"cannot open .*new\.db: database is locked"):
        Database(contested(tries=1))


def test_charts_equal_the_raw_data_whether_folded_or_not(store):
    values = np.random.default_rng(0).integers(1, 1000, (2, 4000)).astype(float)
    values[1, 1000:1600] = np.nan
    keys = [store.join("run", rank, 2) for rank in (0, 1)]
    for steps in np.array_split(np.arange(4000), 3):
        store.fold()
        for rank, key in enumerate(keys):
            store.send(key, step_table(rank, steps.tolist(), step_ms=values[rank, steps].tolist()))
    for points in (2000, 300, 20, 2):
        found = store.read(downsample, store.series(), ["step_ms"], points)
        assert found.count <= points + 1
        buckets = found.columns["step_ms"]
        for bucket, lane in np.ndindex(buckets.count.shape):
            raw = values[lane, bucket * found.size : (bucket + 1) * found.size]
            raw = raw[~np.isnan(raw)]
            expected = (raw.min(initial=np.inf), raw.max(initial=-np.inf), raw.sum(), len(raw))
            assert tuple(buckets.cells[bucket, :, lane]) == expected


def test_a_delivery_that_fails_spares_those_in_the_same_commit(store):
    keys = [store.join("run", rank, 2) for rank in (0, 1)]
    over_time = wire.Table("steps", "1", [1.0], {"step_ms": [1.0]})
    good = store.writer.store(delivery(keys[0], wire.Batch(1, 1, [step_table(0, [1])])))
    bad = store.writer.store(delivery(keys[1], wire.Batch(1, 1, [over_time])))
    assert good.result()[0].seq == 1
    with pytest.raises(RefusedError, match="runs along step"):
        bad.result()


def test_a_finding_may_hold_any_text_and_keeps_what_people_set(store):
    store.join()
    evidence = {"share": np.float64(0.5), "unknown": float("nan"), "text": "a\0b"}
    finding_id = store.save("run", title="a\0b", evidence=evidence)
    store.write(findings.set_muted, finding_id, True)
    for at in (5, 6):
        store.write(findings.set_acknowledged, finding_id, at)
    store.save("run", id=finding_id, title="a\0b", evidence=evidence)
    [found] = store.read(findings.findings_of, store.run().key)
    assert (found.title, found.muted, found.acknowledged_at) == ("ab", True, 5)
    assert found.evidence == {"share": 0.5, "unknown": None, "text": "a\0b"}


def test_servers_that_write_one_run_together_lose_and_double_nothing(database_url, cleanup):
    """Every batch reaches both servers, as after a reconnect; each rank has a column of its own."""
    ranks, steps = range(6), range(1, 13)
    with ThreadPoolExecutor(12) as pool:
        both = [cleanup(store) for store in pool.map(Store, [database_url] * 2)]
        keys = list(pool.map(lambda r: both[r % 2].join(f"node-{r % 3}", r, len(ranks)), ranks))

        def report(store, rank):
            who = replace(hello("any", rank, len(ranks)).identity, shared_run_id="run")
            for step in steps:
                table = step_table(rank, [step], **{f"of_{rank}_{step % 3}": [float(step)]})
                batch = wire.Batch(step, step, [table], identity=who if step == 2 + rank else None)
                store.writer.store(delivery(keys[rank], batch)).result()
                if step % 4 == rank:
                    store.writer.submit(rollups.fold).result()

        for done in [pool.submit(report, store, rank) for rank in ranks for store in both]:
            done.result()
    store = both[0]
    store.fold()
    assert [run.id for run in store.read(runs.list_runs, 10)] == ["run"]
    assert len(store.read(runs.attempts_of, store.run().key)) == 1
    source = store.series()
    for rank in ranks:
        columns = [f"of_{rank}_{part}" for part in range(3)]
        rows = in_order(store.read(read_rows, source, columns), source)
        own = [(x, np.nansum(values)) for x, lane, values in rows if lane == str(rank)]
        assert own == [(step, step) for step in steps]
        folded = store.read(rollups.read_buckets, source, columns, 0, 16, 1)
        assert sum(b.total[0, source.lanes[str(rank)]] for b in folded.values()) == sum(steps)


@pytest.mark.skipif(not hasattr(sqlite3.Connection, "setlimit"), reason="needs Python 3.11")
def test_a_thousand_ranks_fit_an_sqlite_that_takes_999_variables(tmp_path, cleanup, monkeypatch):
    configure = sqlite_setup._on_connect

    def as_in_rhel_8(connection, record):
        configure(connection, record)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)

    monkeypatch.setattr(sqlite_setup, "_on_connect", as_in_rhel_8)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    store, ranks = cleanup(Store(f"sqlite:///{tmp_path}/test.db")), range(1100)
    keys = store.write(lambda c: [register(c, hello("run", r, len(ranks)), 0)[0] for r in ranks])
    lines = [[wire.OutputLine(0, f"line of {rank}")] for rank in ranks]
    batches = [wire.Batch(1, 1, [step_table(rank, [1, 2])], output=lines[rank]) for rank in ranks]
    assert len(store.writer.store(*map(delivery, keys, batches)).result()) == 1100
    store.write(rollups.fold, keys)
    chart = store.read(downsample, store.series(), ["step_ms"], 2000)
    assert chart.columns["step_ms"].count.sum() == 2200
    store.write(runs.stop_watching, store.run(), [], True)
    while store.write(retention.trim, retention.Limits(1, 1, 0), 1e6):
        pass
    assert store.read(retention.stored_bytes) == 0


def test_an_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(DatabaseError, match=r"the server needs 3\.26; use a Python from conda"):
        Database(f"sqlite:///{tmp_path}/test.db")
