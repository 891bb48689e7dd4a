"""What a rank leaves out to stay cheap: readings in a very large job, and events in short steps."""

import pytest

from stallwatch import _rows
from stallwatch._probes.event_budget import MARKS_IN_A_PASS, EventBudget
from stallwatch._probes.timeline import Input, StepEnd


def test_readings_become_one_for_each_span_and_steps_stay(monkeypatch):
    rows, taken = _rows.Rows(), []
    for second in range(100, 110):
        flags = {101: 8.0, 102: 64.0}.get(second, 0.0)
        reading = {"power_w": second, "throttle_reasons": flags, "ecc_uncorrected_total": second}
        rows.add("gpu", second, reading, lane="a")
        rows.add("steps", second, {"step_ms": 1.0}, step=second)
        monkeypatch.setattr(_rows.time, "monotonic", lambda now=second + 0.1: now)
        taken += rows.take(0, 0, span_s=4)[0]
    taken += rows.take(0, 0)[0]  # as at the end of a job
    assert [step for table in taken for step in table.steps or ()] == list(range(100, 110))
    assert [(t.at_s, *t.columns.values()) for t in taken if t.kind == "gpu"] == [
        ([103], [101.5], [72], [103]),
        ([107], [105.5], [0], [107]),
        ([108, 109], [108, 109], [0, 0], [108, 109]),
    ]


def timed_phases(budget, step, layers, step_s):
    """Those of the marks that get an event, in a step with a wait in each layer."""
    phases = ["forward", *["wait", "forward"] * layers, "other"]
    phases += ["backward", *["wait", "backward"] * layers, "wait", "other", "optimizer", "other"]
    notes = [Input(), *[None] * (len(phases) - 2), StepEnd(step)]
    times = (step_s * (step - 1 + number / len(phases)) for number in range(1, len(phases) + 1))
    marks = [(*mark, None) for mark in zip(phases, times, notes, strict=True)]
    return [mark[0] for mark in marks if not budget.spares(mark)], phases


@pytest.mark.parametrize("layers", [20, 2000])
def test_a_short_step_gets_few_events_however_deep_unless_it_is_sampled(layers):
    budget = EventBudget()
    for step in range(1, 60):
        timed, every = timed_phases(budget, step, layers, step_s=0.1)
        if step <= 32 or step % 7 == 0:
            assert timed == every
        else:
            # Wherever a wait gets no event, the last event before it stands for a wait.
            assert timed[MARKS_IN_A_PASS + 1 :] == [
                "wait", "other", "backward", "wait", "other", "optimizer", "other",
            ]  # fmt: skip


@pytest.mark.parametrize(("layers", "step_s", "blocks"), [(3, 0.1, 0), (99, 0.3, 0), (99, 0.1, 1)])
def test_few_waits_long_steps_and_blocking_waits_get_every_event(
    layers, step_s, blocks, monkeypatch
):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", str(blocks))
    budget = EventBudget()
    for step in range(1, 60):
        timed, every = timed_phases(budget, step, layers, step_s)
        assert timed == every
