import subprocess

import numpy as np
import pytest
import sqlalchemy as sa

from stallwatch_server.store import schema
from stallwatch_server.store.purge import Purge
from stallwatch_server.store.records import deletion, findings, runs
from stallwatch_server.store.series import retention
from stallwatch_server.store.series.charts import downsample
from stallwatch_server.store.series.chunks import raw_extent
from stallwatch_server.store.series.retention import Limits
from stallwatch_server.store.team import tokens
from support.agents import step_table
from support.basics import clean_environment
from support.manual import examples
from support.storage import Store

DAY, FOR_EVER = 86_400, float("inf")


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(retention, "SLICE_ROWS", 50)


def fill(store, run_id, days, ended=True):
    """1,024 steps on each of these days, and a finding."""
    key = store.join(run_id)
    for part, day in enumerate(days):
        store.send(key, step_table(0, range(1024 * part, 1024 * (part + 1))), at=day * DAY)
    store.fold()
    store.save(run_id, "opened")
    store.write(runs.stop_watching, store.run(run_id), [], ended)


def trim(store, day, raw_days=FOR_EVER, rollup_days=FOR_EVER, size_bytes=FOR_EVER):
    limits = Limits(raw_days * DAY, rollup_days * DAY, size_bytes)
    while store.write(retention.trim, limits, day * DAY):
        pass


def chart(store, run_id, *span):
    """The steps in a point, the steps counted, and their highest value."""
    found = store.read(downsample, store.series(run_id), ["step_ms"], 2000, *span)
    buckets = found and found.columns["step_ms"]
    return found and (found.size, buckets.count.sum(), np.max(buckets.high))


def count(store, table):
    return store.read(lambda c: c.execute(sa.select(sa.func.count()).select_from(table)).scalar())


def test_by_age_raw_rows_go_first_then_rollups_and_findings_stay(store):
    fill(store, "run", days=[0, 10])
    assert chart(store, "run") == (2, 2048, 20470)
    trim(store, 15, raw_days=14, rollup_days=100)
    assert store.read(raw_extent, store.series()) == (1024, 2047)
    assert chart(store, "run") == (16, 2048, 20470)
    assert chart(store, "run", 1024, 1123) == (1, 100, 11230)
    trim(store, 109, raw_days=14, rollup_days=100)
    assert count(store, schema.chunks) == 0
    assert chart(store, "run") == (16, 2048, 20470)
    assert chart(store, "run", 32, 63) == (16, 32, 630)
    trim(store, 111, raw_days=14, rollup_days=100)
    assert chart(store, "run") is None
    assert count(store, schema.rollups) == store.read(retention.stored_bytes) == 0
    assert len(store.read(findings.findings_of, store.run().key)) == 1


def test_by_size_the_oldest_goes_first_and_a_live_run_keeps_what_rules_need(store):
    fill(store, "oldest", days=[0])
    fill(store, "old", days=[1])
    fill(store, "live", days=[2, 3], ended=False)

    def shrink_a_little():
        size_bytes = store.read(retention.stored_bytes) - 1
        trim(store, 3, size_bytes=size_bytes)
        assert store.read(retention.stored_bytes) <= size_bytes

    shrink_a_little()
    assert store.read(raw_extent, store.series("oldest")) == (256, 1023)
    while store.series("live").raw_from < 1024:
        shrink_a_little()
    assert [chart(store, name)[0] for name in ("oldest", "old", "live")] == [16, 16, 16]
    shrink_a_little()
    assert [chart(store, name)[0] for name in ("oldest", "old", "live")] == [64, 16, 16]
    trim(store, 3, size_bytes=1)
    assert chart(store, "oldest") is chart(store, "old") is None
    assert chart(store, "live") == (65536, 2048, 20470)
    assert chart(store, "live", 1024, 2047) == (1, 1024, 20470)


def test_small_runs_go_many_to_a_slice_and_no_more_than_must(store):
    for number in range(40):
        store.send(store.join(f"run{number}", at=number), step_table(0, range(32)), at=number)
        store.write(runs.stop_watching, store.run(f"run{number}"), [], True)
    store.fold()
    limits, slices = Limits(FOR_EVER, FOR_EVER, store.read(retention.stored_bytes) // 4), 0
    while store.write(retention.trim, limits, DAY):
        slices += 1
    assert slices <= 2 + 2 * len(retention.WIDTHS)  # only the last run loses a width at a time
    assert 0.9 * limits.size_bytes < store.read(retention.stored_bytes) <= limits.size_bytes
    kept = [chart(store, f"run{number}") is not None for number in range(40)]
    assert kept == sorted(kept)
    assert chart(store, "run39") == (16, 32, 310)
    trim(store, 1, size_bytes=0)
    assert count(store, schema.rollups) == store.read(retention.stored_bytes) == 0


def test_rows_that_are_not_in_the_rollups_yet_are_kept(store):
    store.send(store.join(), step_table(0, [1, 2]))
    trim(store, 100, raw_days=1)
    assert chart(store, "run") == (1, 2, 20)


def test_deleting_a_run_leaves_nothing_of_it_and_all_of_the_others(store):
    fill(store, "kept", days=[0])
    before = {table.name: count(store, table) for table in schema.metadata.sorted_tables}
    fill(store, "expired", days=[0] * 15)
    store.write(deletion.delete_run, store.run("expired").key, 0)
    assert Purge(store.database, store.writer).remove_slice()
    restarted = Purge(store.database, store.writer)
    while restarted.remove_slice():
        pass
    after = {table.name: count(store, table) for table in schema.metadata.sorted_tables}
    assert after == before | {"tombstones": 2}
    assert chart(store, "kept") == (1, 1024, 10230)


def test_the_manuals_backup_and_restore(store, tmp_path, cleanup, request):
    commands = examples("how-to/back-up-and-upgrade.md", "Back up and restore", "sh")
    environment = clean_environment(tmp_path, DB=store.url.removeprefix("sqlite:///"))
    backup, restore = commands[:2]
    if store.url.startswith("postgresql"):
        backup, restore = commands[2:]
        environment["PATH"] = f"{request.getfixturevalue('postgres').bin}:{environment['PATH']}"
    fill(store, "run", days=[0])
    secret = store.token("viewer")
    subprocess.run(backup, shell=True, check=True, cwd=tmp_path, env=environment)
    fill(store, "later", days=[0])
    store.close()
    subprocess.run(restore, shell=True, check=True, cwd=tmp_path, env=environment)
    restored = cleanup(Store(store.url))
    assert [run.id for run in restored.read(runs.list_runs, 10)] == ["run"]
    assert restored.read(tokens.find, secret).role == "viewer"
    assert len(restored.read(findings.findings_of, restored.run().key)) == 1
    fill(restored, "next", days=[0])
    assert chart(restored, "run") == chart(restored, "next") == (1, 1024, 10230)
