"""A hang teaches the agent nothing, and a real pause still does."""

import pytest

from stallwatch._core import limits, wire
from stallwatch._monitor.progress import Pace
from stallwatch._probes.usual_times import STEP, TAKE_BACK_S, Stoppages, UsualTimes
from stallwatch._watchdog.recurrence import Recurrence
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import runs
from stallwatch_server.store.records.snapshots import load_snapshot
from support.jobs import torchrun
from support.slack import Receiver

TWO_HANGS = """
    import pathlib, time, torch, torch.distributed as dist

    def stick_until(name):
        while not pathlib.Path(name).exists():
            time.sleep(0.2)

    class Net(torch.nn.Linear):
        def forward(self, x):
            if dist.get_rank() == 1 and step in (10, 15):
                stick_until(f"go-on-{step}")
            return super().forward(x)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Net(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1000):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        time.sleep(0.04)
"""


def statuses_of(server, run_id):
    database = Database(f"sqlite:///{next(server.home.glob('*.db'))}")
    try:
        with database.read() as connection:
            [attempt] = runs.attempts_of(connection, runs.find_run(connection, run_id).key)
            return [rank.status for rank in load_snapshot(connection, attempt, []).ranks]
    finally:
        database.close()


def test_a_second_hang_is_alerted_by_the_same_limit_as_the_first(new_server, new_job, cleanup):
    hook = cleanup(Receiver())
    server = new_server(STALLWATCH_WEBHOOK=hook.url, STALLWATCH_WEBHOOK_SECRET="s")
    job = new_job(server).write(TWO_HANGS).start(*torchrun(2), flags=["--stall-after", "5"])

    def events():
        return [m["event"] for m in hook.messages if (m["finding"] or {}).get("kind") == "hang"]

    job.until(events)
    (job.folder / "go-on-10").touch()
    job.until(lambda: len(events()) == 3)
    assert events() == ["opened", "resolved", "opened"]
    first, second = (m["finding"] for m in hook.messages if m["event"] == "opened")
    assert first["id"] != second["id"]
    # Neither the rank that stuck nor the one that waited has learned the five seconds.
    for status in statuses_of(server, server.run(job.name)["id"]):
        assert status.step == 15
        assert max(status.longest_pause_s, *status.slowest_s.values()) < 4


def train(usual, at, steps, first=0, **long_s):
    for step in range(first, first + steps):
        began_at = at
        for phase in ("forward", "wait", "other"):
            usual.learn(phase, at, seconds := long_s.get(phase, 0.1))
            at += seconds
        usual.learn(STEP, began_at, at - began_at)
        usual.end_step(step + 1, at)
    return at


def learned(usual):
    return usual.slowest_s(), usual.longest_pause_s, usual.typical_step_s()


@pytest.mark.parametrize("phase", ["forward", "wait", "other"])
@pytest.mark.parametrize("is_told_late", [False, True])
@pytest.mark.parametrize("steps_before", [2, 10])
def test_a_hang_changes_nothing_that_is_learned(phase, is_told_late, steps_before):
    usual = UsualTimes()
    began_at = train(usual, 0, steps_before)
    if not is_told_late:
        usual.stoppages.add(began_at + 0.2, began_at + 20)
    at = train(usual, began_at, 1, steps_before, **{phase: 20})
    if is_told_late:
        assert usual.slowest_s()[phase] == 20
        usual.stoppages.add(began_at + 0.2, began_at + 20)
    healthy = {"forward": 0.1, "wait": 0.1, "other": 0.1, STEP: 0.3}
    for later_s in (0, 2 * TAKE_BACK_S):
        slowest_s, *others_s = learned(usual)
        assert (slowest_s, others_s) == (pytest.approx(healthy), pytest.approx([0.1, 0.3]))
        train(usual, at + later_s + 2 * TAKE_BACK_S, 1, steps_before + 1)


def test_a_checkpoint_is_learned_beside_a_hang_and_outlasts_the_recent_steps():
    usual = UsualTimes()
    at = train(usual, 0, 10)
    usual.stoppages.add(at, at + 20)
    at = train(usual, train(usual, at, 1, 10, forward=20), 1, 11, other=40)
    assert (usual.slowest_s()["other"], usual.longest_pause_s) == (40, 40)
    train(usual, at, 300, 12)
    assert (usual.slowest_s()["other"], usual.longest_pause_s) == (0.1, 40)


@pytest.mark.parametrize(
    ("silences", "step", "limit_s"),
    [
        ({100: 20, 200: 20}, 300, 10),
        ({100: 20, 200: 20, 300: 20}, 400, 30),
        ({100: 20, 203: 18, 301: 20}, 398, 30),
        ({100: 20, 200: 20, 300: 20}, 350, 10),
        ({100: 20, 120: 20, 300: 20}, 400, 10),
        ({100: 20, 200: 90, 300: 20}, 400, 10),
        ({7: 20, 8: 20, 9: 20}, 10, 30),
    ],
)
def test_only_a_silence_that_keeps_a_schedule_gets_more_time(silences, step, limit_s):
    recurrence = Recurrence()
    for its_step, seconds in silences.items():
        for so_far_s in (10, seconds):
            recurrence.note("forward", its_step, so_far_s)
    status = wire.Status(step, "forward", slowest_s={"forward": 0.1})
    status.due_silence_s = recurrence.expected_s("forward", step)
    assert limits.quiet_limit_s(status, 10) == limit_s
    assert recurrence.expected_s("data", step) == 0


def test_the_time_left_leaves_out_a_hang():
    stoppages = Stoppages()
    pace = Pace(stoppages)
    stoppages.add(20, 320)
    for done, now in enumerate([*range(21), *range(321, 325)]):
        per_s = pace.per_s(wire.Progress("one_cycle", done, 1000), now)
    assert per_s == pytest.approx(1)
