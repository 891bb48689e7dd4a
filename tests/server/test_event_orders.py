"""What a receiver hears of a hung job, for every order of what can happen to it.

The reports go through the real store, rules and dispatcher, on a clock that the test turns.
"""

import itertools

import pytest

from stallwatch._core import wire
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.store.records import runs, telling
from support.post import Post
from support.storage import Store

EVENTS = ("hang", "step", "mute", "unmute", "kill", "restart")


def is_possible(order):
    at = order.index
    is_dead = range(at("kill"), at("restart"))
    acts_when_dead = at("hang") in is_dead or at("step") in is_dead
    return at("mute") < at("unmute") and at("kill") < at("restart") and not acts_when_dead


def expected(order):
    """A receiver is brought up to date whenever the run is not muted, and hears nothing else."""
    heard, owed, is_hung, is_muted, is_told = [], None, False, False, False
    for event in order:
        if event in ("mute", "unmute"):
            is_muted = event == "mute"
        elif event == "hang":
            is_hung = True
        elif is_hung:
            is_hung, owed = False, "resolved" if event == "step" else "ended"
        if not is_muted and is_hung != is_told:
            heard.append("opened" if is_hung else owed)
            is_told = is_hung
    return heard


class Story:
    def __init__(self, post, run_id):
        self.post, self.store, self.run_id = post, post.store, run_id
        self.judge = Judge(self.store.database, self.store.writer, Thresholds(), 0)
        self.restart()

    def hang(self):
        self.status = wire.Status(self.status.step, quiet_s=100, since_step_s=100, phase_s=100)

    def step(self):
        self.status = wire.Status(self.status.step + 1)

    def mute(self, on=True):
        self.store.write(runs.set_muted, self.store.run(self.run_id).key, on)
        self.store.write(telling.catch_up, self.post.now)

    def unmute(self):
        self.mute(False)

    def kill(self, ending=wire.Ending(signal="SIGTERM")):  # noqa: B008
        self.store.send(self.rank, at=self.post.now, ending=ending)
        self.rank = None

    def restart(self):
        self.rank, self.status = self.store.join(self.run_id, at=self.post.now), wire.Status(1)

    def settle(self, pause_s=4):
        self.post.now += pause_s
        if self.rank is not None:
            self.store.send(self.rank, at=self.post.now, status=self.status)
        self.judge.judge_all(self.post.now)
        self.post.wait(0, 0)


@pytest.mark.parametrize("first", [event for event in EVENTS if event not in ("unmute", "restart")])
def test_every_order(first, tmp_path, cleanup):
    post = Post(cleanup(Store(f"sqlite:///{tmp_path}/test.db")), cleanup)
    hook = post.webhook()
    orders = [o for o in itertools.permutations(EVENTS) if o[0] == first and is_possible(o)]
    assert orders
    for order in orders:
        story = Story(post, "-".join(order))
        for event in order:
            getattr(story, event)()
            story.settle()
        assert [message["event"] for message in hook.messages] == expected(order), order
        story.kill()
        for pause_s in (4, 11):
            story.settle(pause_s)
        hook.messages.clear()
