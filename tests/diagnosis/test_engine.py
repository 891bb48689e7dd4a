import dataclasses

import pytest
from benchmarks.detection.__main__ import main
from benchmarks.detection.simulation import Fault

from diagnosis.scenes import Scene
from stallwatch._core import wire
from stallwatch._core.findings import Finding
from stallwatch_server.diagnosis.engine import apply_rules
from stallwatch_server.diagnosis.thresholds import Thresholds

WORDS = {"cause": None, "title": "title", "advice": "advice"}


def standing(kind, rule="of another test"):
    times = {"opened_at": 0, "confirmed_at": 0}
    return Finding(
        kind=kind, severity="critical", id=kind, rule=rule, state="open", **WORDS, **times
    )


def look(scene, *still_open):
    changes = apply_rules(scene.snapshot(50), still_open, 50, Thresholds(), pytest.fail)
    return [(change.finding.kind, change.finding.state, change.alert) for change in changes]


@pytest.mark.parametrize("stoppage", ["hang", "crash"])
def test_a_stoppage_brings_nothing_beside_it_but_broken_hardware(stoppage):
    scene = Scene(Fault("compute", 0.5, (1,))).gpus(utilization_percent=[100, 0, 100, 100])
    assert {kind for kind, _, _ in look(scene)} == {"straggler", "imbalance"}
    assert look(scene, standing(stoppage)) == []
    scene.cards[1].lost = True
    assert look(scene, standing(stoppage)) == [("hardware", "open", "opened")]


def test_a_small_straggler_does_not_hide_a_large_slowdown():
    scene = Scene(Fault("compute", 1.0, from_s=20))
    for cost_share, expected in [(0.4, []), (0.05, [("slowdown", "open", "opened")])]:
        straggler = dataclasses.replace(standing("straggler"), evidence={"cost_share": cost_share})
        assert look(scene, straggler) == expected


@pytest.mark.parametrize(
    ("ending", "ended"),
    [
        (wire.Ending(exit_code=0), ["straggler", "pause", "hang"]),
        (wire.Ending(signal="SIGTERM"), ["straggler", "pause"]),
    ],
)
def test_all_findings_end_with_their_job_and_those_about_a_running_one_close(ending, ended):
    scene = Scene(Fault("compute", 0.5, (1,)))
    for rank in range(4):
        scene.change_rank(rank, ending=ending)
    others = map(standing, ["pause", "hang", "hardware", "config", "numerics"])
    found = look(scene, standing("straggler", "straggler"), *others)
    assert [kind for kind, state, _ in found if state == "resolved"] == ended
    assert [alert for _, _, alert in found] == ["ended"] * 6


def test_a_throttled_gpu_that_is_then_lost_is_news():
    scene = Scene(workers=2).gpus(throttle_reasons=[4, 0x40])
    [throttled] = scene.findings()
    scene.cards[1].lost = True
    changes = apply_rules(scene.snapshot(59), [throttled], 59, Thresholds(), pytest.fail)
    [news] = [change.finding for change in changes if change.alert == "opened"]
    assert (news.cause, news.id != throttled.id) == ("gpu_lost", True)


def test_a_hang_is_no_time_in_which_a_straggler_has_gone():
    clearing = dataclasses.replace(standing("straggler", "straggler"), clear_since=40)
    still_open = [clearing, standing("hang")]
    [change] = apply_rules(Scene().snapshot(50), still_open, 50, Thresholds(), pytest.fail)
    assert (change.finding.clear_since, change.alert) == (None, None)


def test_the_benchmark_reports_and_fails_on_a_missed_target(capsys, monkeypatch):
    arguments = ["--faulty-runs=4", "--healthy-days=0.02", "--no-real"]
    assert main(arguments) == 0
    assert "| straggler, 20% | 1 | 1.000 | 1.000 |" in capsys.readouterr().out
    monkeypatch.setattr("stallwatch_server.diagnosis.signals.peers.MIN_EXCESS_MS", 1e9)
    assert main(arguments) == 1
