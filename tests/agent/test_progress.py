import json
from pathlib import Path

import pytest

from stallwatch._core.wire import Progress
from stallwatch._monitor.progress import Pace
from stallwatch._probes.usual_times import Stoppages
from support.agents import run_detail

SCRIPT = Path(__file__).parent / "scripts" / "progress.py"
OFFLINE = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}


def test_progress_comes_from_whatever_really_knows_the_total(job, server):
    job.start("python", SCRIPT, **OFFLINE)
    job.until(lambda: (job.folder / "seen.json").exists() or job.process.poll() is not None)
    assert job.process.poll() is None, job.stderr
    seen = json.loads((job.folder / "seen.json").read_text())

    def told(name, *fields):
        """The different things that a loop was seen to report, in order."""
        return list(dict.fromkeys(tuple(p[field] for field in fields) for p in seen[name] if p))

    def last(name, *fields):
        return tuple(seen[name][-1][field] for field in fields)

    # Neither a peek nor a validation loader that is kept half-read counts.
    in_order = [(1, done) for done in range(2, 11)] + [(2, done) for done in range(1, 11)]
    for name in ("loader", "sharded"):
        assert told(name, "epoch", "done") == in_order
        assert told(name, "source", "total", "is_resumed") == [("loader", 10, False)]
    assert told("loader resumed", "epoch", "is_resumed") == [(1, True)]
    assert seen["cut short"][-1] is None
    assert not told("stream", "total")
    assert not told("own sampler", "total")

    assert last("one cycle", "source", "done", "total", "epoch") == ("one_cycle", 10, 10, 2)
    assert told("one cycle resumed", "done", "total") == [(done, 10) for done in range(7, 11)]
    assert told("staged", "source") == told("cosine", "source") == [("loader",)]
    assert last("linear", "source", "done", "total") == ("transformers_schedule", 20, 20)
    assert last("linear outlived", "source") == ("loader",)

    assert told("lightning", "done", "total") == [(done, 30) for done in range(3, 31)]
    assert told("lightning", "epoch", "epochs") == [(1, 3), (2, 3), (3, 3)]
    assert told("lightning resumed", "epoch", "done") == [(3, done) for done in range(21, 31)]
    assert told("lightning mid-epoch", "done") == [(done,) for done in range(17, 31)]
    assert told("lightning steps", "done", "total", "epochs") == [(n, 7, None) for n in range(1, 8)]
    assert last("lightning stream", "done", "total", "unit") == (2, 2, "epochs")
    assert last("lightning stream", "may_end_early") == (True,)

    assert told("transformers", "done", "total") == [(done, 10) for done in range(1, 11)]
    assert last("transformers", "per_s", "epochs") == (pytest.approx(1), 2)
    assert seen["abandoned"][0]
    assert seen["abandoned"][-1] is None
    assert told("transformers resumed", "done", "epoch") == [(5, 1), (6, 2), (7, 2)]

    def shown():
        progress = run_detail(server, server.run(job.name)["id"])["training"]["progress"] or {}
        return progress.get("summary"), progress.get("basis")

    expected = ("70% done, epoch 2 of 2", "7 of 10 steps, from the Transformers Trainer")
    job.until(lambda: shown() == expected)
    (job.folder / "go on").touch()
    job.wait().until_state("finished")
    assert shown() == (None, None)


def test_the_pace_forgets_warm_up_takes_in_pauses_and_starts_anew_with_its_count():
    pace, done = Pace(Stoppages()), 5000  # resumed

    def read(now):
        return pace.per_s(Progress("one_cycle", done, 10**6), now)

    assert [read(now) for now in range(5)] == [None] * 5
    for now in range(5, 1005):
        # It compiles for a minute, and later evaluates for a fifth of the time.
        done += now % 20 == 0 if now < 65 else 10 * (now % 50 >= 10)
        per_s = read(now)
    assert per_s == pytest.approx(8, rel=0.03)
    done = 0
    assert read(1006) is None
