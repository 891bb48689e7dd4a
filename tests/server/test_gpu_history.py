"""What the GPUs page is told about each card, from reports that are made up."""

import pytest
import sqlalchemy as sa

from stallwatch._core import wire
from stallwatch._core.findings import Finding, Suspect
from stallwatch_server import clock
from stallwatch_server.api.ui import fleet
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.gpus import survey
from stallwatch_server.store import schema
from stallwatch_server.store.purge import Purge
from stallwatch_server.store.records import deletion, findings, gpu_history, gpu_surveys, runs
from stallwatch_server.store.series import retention
from support.storage import delivery

NOW = 1_800_000_000
IDLE, FULL = {"memory_used_mib": 4}, {"memory_used_mib": 70_000}


@pytest.fixture(autouse=True)
def _fixed_time_and_no_budget(monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: NOW)
    monkeypatch.setattr(survey, "WORK_S", 60)


class Rank:
    """It began ``ago_s`` before now."""

    def __init__(self, store, run_id="run", ago_s=100, uses=(), **identity):
        self.store, self.began_at, self.seq = store, NOW - ago_s, 0
        self.key = store.join(run_id, at=self.began_at, **identity)
        self.say(0, facts=wire.Facts(gpu_uuids=list(uses)))

    def say(self, at_s, *gpus, **reports):
        """A keyword such as ``a`` gives the readings of that GPU."""
        tables = [
            wire.Table("gpu", uuid, [at_s], {c: [v] for c, v in reports.pop(uuid).items()})
            for uuid in "abcd"
            if uuid in reports
        ]
        self.seq += 1
        batch = wire.Batch(at_s, self.seq, tables, gpus=list(gpus) or None, **reports)
        self.store.writer.store(delivery(self.key, batch, self.began_at + at_s)).result()
        return self


def card(uuid, index=None, **facts):
    return wire.Gpu(uuid, "abcd".index(uuid) if index is None else index, **facts)


def ecc(count):
    return {"ecc_uncorrected_total": count}


def page(store, *projects):
    survey.Surveyor(store.database, store.writer).survey_some()
    return {gpu.uuid: gpu for gpu in fleet._fleet(store.database, projects or None).gpus}


def faults(gpu):
    """(label, seconds ago, users), newest first."""
    return [(f.label, round(NOW - f.at), [run.id for run in f.runs]) for f in gpu.faults]


def set_state(store, run_id, state):
    store.write(runs.set_verdict, store.run(run_id), state, None)


def judge(store, at=NOW):
    Judge(store.database, store.writer, Thresholds(), 0).judge_all(at)


def accuse(store, run_id, attempt, title, *suspects, kind="straggler", cause="compute", at=NOW):
    key = store.run(run_id).key
    words = {"id": title, "rule": "made up", "title": title, "advice": "", "severity": "warning"}
    words["evidence"] = {"message": "any \0 text"}
    times = {"state": "open", "opened_at": at, "confirmed_at": at}
    finding = Finding(kind=kind, cause=cause, suspects=list(suspects), **words, **times)
    store.write(findings.save, key, store.read(runs.attempts_of, key)[attempt].key, finding)
    set_state(store, run_id, "running")


def delete(store, run_id):
    store.write(deletion.delete_run, store.run(run_id).key, NOW)
    salvage = survey.Surveyor(store.database, store.writer).salvage
    purge = Purge(store.database, store.writer, salvage)
    while purge.remove_slice():
        pass


def test_a_card_is_free_only_on_a_fresh_reading_that_shows_nothing(store):
    cases = {
        "idle": ({"process_mib": {}}, IDLE, 99, "free"),
        "unified memory": ({"process_mib": {}}, {"power_w": 9}, 99, "free"),
        "old": ({"process_mib": {}}, IDLE, 60, "unseen"),
        "nothing to go by": ({}, {"power_w": 9}, 99, "unseen"),
        "a small process": ({"process_mib": {7: 300}}, IDLE, 99, "occupied"),
        "another container's memory": ({"process_mib": {}}, FULL, 99, "occupied"),
        "its load": ({"process_mib": {}}, {**IDLE, "utilization_percent": 80}, 99, "occupied"),
        "MIG": ({"process_mib": {}, "mig_uuids": ["MIG-1"]}, IDLE, 99, "partly_seen"),
        "lost": ({"lost": True}, {"power_w": None}, 60, "lost"),
    }
    tables = [
        wire.Table("gpu", name, [at_s], {column: [value] for column, value in row.items()})
        for name, (_, row, at_s, _) in cases.items()
    ]
    gpus = [wire.Gpu(name, at, **case[0]) for at, (name, case) in enumerate(cases.items())]
    store.send(store.join(at=NOW - 100), *tables, gpus=gpus, at=NOW)
    assert {uuid: gpu.state for uuid, gpu in page(store).items()} == {
        name: case[-1] for name, case in cases.items()
    }


def test_a_card_whose_run_lost_contact_says_whose_it_was(store):
    Rank(store, "gone", 900, uses="a").say(5, card("a"), card("b"), a=FULL, b=IDLE)

    def states():
        return [(gpu.state, [run.id for run in gpu.users]) for gpu in page(store).values()]

    assert states() == [("no_contact", ["gone"]), ("unseen", [])]  # before any verdict
    set_state(store, "gone", "no_contact")
    store.write(runs.stop_watching, store.run("gone"), [], True)
    assert states() == [("no_contact", ["gone"]), ("unseen", [])]
    witness = Rank(store, "other", uses="b").say(98, card("a"), card("b"), a=FULL, b=FULL)
    assert states() == [("occupied", ["gone"]), ("in_use", ["other"])]
    witness.say(99, a=IDLE)
    assert states()[0] == ("free", [])


def test_a_rank_that_has_ended_no_longer_uses_its_card(store):
    Rank(store, uses="a", world_size=2).say(99, ending=wire.Ending(0))
    Rank(store, uses="b", rank=1, world_size=2).say(99, card("a"), card("b"), a=IDLE, b=FULL)
    assert [gpu.state for gpu in page(store).values()] == ["free", "in_use"]


def test_another_projects_run_fills_a_card_and_is_not_named(store):
    Rank(store, "mine", 900, project="ours").say(1, card("a"), ending=wire.Ending(0))
    secret = Rank(store, "secret", uses="a", project="secret", owner="secret", host="secret-pod")
    secret.say(99, card("a", xids=[48], xid_at_s={48: 90}), card("b"), a=FULL)
    accuse(store, "secret", 0, "secret", Suspect(0, None, "secret-pod", 0))
    [gpu] = page(store, "ours").values()
    assert (gpu.state, gpu.has_other_users, faults(gpu)) == ("in_use", True, [("Xid 48", 10, [])])
    assert "secret" not in gpu.model_dump_json()
    assert faults(page(store)["a"]) == [("Xid 48", 10, ["secret"])]


def titles(store):
    return {uuid: [one.title for one in gpu.findings] for uuid, gpu in page(store).items()}


def test_a_finding_stays_with_its_card_when_a_restart_renumbers_them(store):
    Rank(store, ago_s=900, uses="a").say(5, card("a", 0), card("b", 1))
    accuse(store, "run", 0, "first", Suspect(0, None, "node", 0))
    Rank(store, uses="b").say(5, card("b", 0), card("a", 1), card("c", 2))
    accuse(store, "run", 1, "second", Suspect(0, None, "node", 0))
    assert titles(store) == {"a": ["first"], "b": ["second"], "c": []}
    assert page(store)["a"].index == 1


def test_containers_with_one_host_name_and_index_keep_their_findings_apart(store):
    for rank, uuid in enumerate("ab"):
        Rank(store, uses=uuid, rank=rank, world_size=2).say(5, card(uuid, 0))
    accuse(store, "run", 0, "of rank 0", Suspect(0, None, "node", 0))
    accuse(store, "run", 0, "of either", Suspect(None, None, "node", 0))
    assert titles(store) == {"a": ["of rank 0"], "b": []}


def test_cards_in_one_finding_show_each_its_own_fault(store):
    rank = Rank(store, uses="abc").say(80, card("a"), card("b"), card("c"), b=ecc(0))
    lost, xid = card("a", lost=True, lost_at_s=95), card("c", xids=[74], xid_at_s={74: 97})
    rank.say(99, lost, card("b"), xid, b=ecc(1))
    judge(store)
    [finding] = store.read(findings.findings_of, store.run().key)
    assert len(finding.suspects) == 3
    assert [(faults(gpu), gpu.findings) for gpu in page(store).values()] == [
        ([("Lost", 5, ["run"])], []),
        ([("ECC", 1, ["run"])], []),
        ([("Xid 74", 3, ["run"])], []),
    ]


def test_runs_on_two_mig_instances_share_one_card_and_one_xid(store):
    for name, at_s in (("MIG-1", 90), ("MIG-2", 91)):
        whole = card("a", mig_uuids=[name], xids=[94], xid_at_s={94: at_s})
        Rank(store, name, uses=[name]).say(99, whole, a=FULL)
    [gpu] = page(store).values()
    [(label, ago_s, users)] = faults(gpu)
    assert (label, ago_s, sorted(users)) == ("Xid 94", 10, ["MIG-1", "MIG-2"])
    assert len(gpu.users) == 2


def test_only_xids_that_point_to_the_card_flag_it(store):
    xids = {"a": 31, "b": 63, "c": 79, "d": 999}
    Rank(store).say(5, *(card(uuid, xids=[xid]) for uuid, xid in xids.items()))
    shown = page(store).values()
    assert [gpu.concern and gpu.concern.weight for gpu in shown] == [
        None,
        "warning",
        "critical",
        None,
    ]
    assert ["program" in gpu.faults[0].detail for gpu in shown] == [True, False, False, False]


def test_faults_outlast_the_next_job_and_their_run_even_if_it_was_never_surveyed(store):
    rank = Rank(store, "first", 900, uses="a").say(1, a=ecc(0))
    rank.say(50, card("a", xids=[48], xid_at_s={48: 40}), card("b"), a=ecc(2))
    delete(store, "first")
    expected = [("ECC", 850, []), ("Xid 48", 860, [])]
    assert {uuid: faults(gpu) for uuid, gpu in page(store).items()} == {"a": expected}
    Rank(store, "second", uses="a").say(99, card("a"), a=ecc(2))
    assert faults(page(store)["a"]) == expected


def test_a_card_stays_while_any_run_that_reported_it_does_but_no_simulated_one_longer(store):
    for run_id, ago_s in (("old", 900), ("new", 100)):
        Rank(store, run_id, ago_s).say(5, card("a"), card("b", simulated=True, xids=[79]))
    page(store)
    delete(store, "new")
    assert list(page(store)) == ["a", "b"]
    delete(store, "old")
    assert not page(store)


@pytest.mark.parametrize("surveys_between", [True, False])
def test_memory_errors_on_an_idle_card_count_once_and_blame_nobody(store, surveys_between):
    counts = [(3, 3), (3, 3), (5, 5), (5, 6), (6, 6), (1, 1)]  # at each job's start and end
    for job, (first, last) in enumerate(counts):
        rank = Rank(store, f"job-{job}", 10_000 - 1000 * job, uses="a")
        for at_s, count in ((10, first), (300, first), (301, last), (600, last)):
            rank.say(at_s, card("a"), card("b"), a=ecc(0), b=ecc(count))
        if surveys_between:
            page(store)
    used, idle = page(store).values()
    assert (used.faults, used.concern) == ([], None)
    assert faults(idle) == [
        ("ECC", pytest.approx(ago_s, abs=1), []) for ago_s in (4990, 6699, 7990, 9990)
    ]
    assert [fault.detail for fault in idle.faults[:2]] == [
        "1 uncorrectable memory error, already counted when a job began",
        "its count of uncorrectable memory errors rose to 6",
    ]


def test_the_same_count_after_a_reset_is_a_new_error(store):
    for job, count in enumerate([1, 0, 1]):
        Rank(store, f"job-{job}", 900 - 100 * job).say(0, card("a"), a=ecc(count))
        page(store)
    assert faults(page(store)["a"]) == [("ECC", 700, []), ("ECC", 900, [])]


def test_what_retention_has_left_of_an_old_run_is_found(store):
    """As after an upgrade: the agent gave no times, and the run was never surveyed."""
    rank = Rank(store, ago_s=5000, uses="ab").say(1, a=ecc(0), c=ecc(7))
    rank.say(20, card("a"), card("b", xids=[119]), card("c"), a=ecc(0))
    judge(store, NOW - 4980)
    rank.say(1000, card("a"), card("b", xids=[119]), card("c"), a=ecc(1))
    store.fold()
    while store.write(retention.trim, retention.Limits(60, 10**6, 10**9), NOW):
        pass
    assert not store.read(lambda c: c.scalar(sa.select(sa.func.count(schema.chunks.c.key))))
    assert [faults(gpu) for gpu in page(store).values()] == [
        [("ECC", pytest.approx(4000, abs=16), ["run"])],
        [("Xid 119", 4980, ["run"])],
        [("ECC", pytest.approx(4999, abs=16), [])],
    ]


def test_a_memory_error_that_only_a_crash_told_of_outlasts_its_run(store):
    Rank(store, uses="a").say(5, card("a"), card("b"))
    accuse(store, "run", 0, "crash", Suspect(0, None, "node", 0), kind="crash", cause="ecc")
    delete(store, "run")
    assert {uuid: faults(gpu) for uuid, gpu in page(store).items()} == {"a": [("ECC", 0, [])]}


def test_a_review_holds_until_the_same_xid_comes_again(store):
    rank = Rank(store).say(11, card("a", xids=[74], xid_at_s={74: 10}))
    review = gpu_history.Review(page(store)["a"].concern.latest_at, NOW, "ana")
    store.write(gpu_history.set_review, "a", review)
    rank.say(50, card("a", xids=[74, 13], xid_at_s={74: 10, 13: 49}))
    assert (page(store)["a"].concern, page(store)["a"].review.by) == (None, "ana")
    rank.say(61, card("a", xids=[74, 13], xid_at_s={74: 12, 13: 49}))
    assert page(store)["a"].concern.labels == ["Xid 74"]


def test_a_flood_of_one_xid_pushes_out_no_other(store):
    rank = Rank(store, ago_s=1000)
    for at_s in range(10, 10 * (gpu_surveys.KEPT_ALIKE + 4), 10):
        rank.say(at_s, card("a", xids=[48, 13], xid_at_s={48: 1, 13: at_s}))
        labels = [fault.label for fault in page(store)["a"].faults]
    assert labels == [*["Xid 13"] * gpu_surveys.KEPT_ALIKE, "Xid 48"]


def test_a_retired_host_returns_for_a_new_report_and_not_for_an_old_one(store):
    def retired():
        page(store)
        return [one.host for one in fleet._fleet(store.database, None).retired]

    Rank(store, "first", 900).say(5, card("a"))
    store.write(gpu_history.retire, gpu_history.Retirement("node", NOW - 500, None))
    Rank(store, "uploaded", 800).say(5, card("a"))
    assert retired() == ["node"]
    Rank(store, "new").say(5, card("b"))
    assert retired() == []
