"""What a receiver hears of a hung job, for every order of what can happen to it.

The reports go through the real store, rules and dispatcher, on a clock that the test turns.
"""

import itertools

import pytest

from stallwatch._core import wire
from support.post import Post
from support.storage import Store
from support.story import Story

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


@pytest.mark.parametrize("first", [event for event in EVENTS if event not in ("unmute", "restart")])
def test_every_order(first, tmp_path, cleanup):
    post = Post(cleanup(Store(f"sqlite:///{tmp_path}/test.db")), cleanup)
    hook = post.webhook()
    orders = [o for o in itertools.permutations(EVENTS) if o[0] == first and is_possible(o)]
    assert orders
    for order in orders:
        story = Story(post, "-".join(order))
        story.play(*order)
        assert [message["event"] for message in hook.messages] == expected(order), order
        story.kill()
        for pause_s in (4, 11):
            story.settle(pause_s)
        hook.messages.clear()


def test_a_rank_learns_of_a_hang_that_ended_before_its_next_batch(tmp_path, cleanup):
    post = Post(cleanup(Store(f"sqlite:///{tmp_path}/test.db")), cleanup)
    story = Story(post, "brief")
    story.play("hang")
    story.step()
    for is_just_over in (True, False):
        story.settle()
        ack = story.store.send(story.rank, at=post.now)
        assert (ack.hang, ack.was_hung) == (None, is_just_over)


def test_a_launcher_is_not_told_of_a_hang_that_its_new_rank_may_have_ended(tmp_path, cleanup):
    """A rank names its launcher only after its hello, and a short one ends before the next look."""
    post = Post(store := cleanup(Store(f"sqlite:///{tmp_path}/test.db")), cleanup)
    own, other = (
        store.join(role="launcher", process_id=name, at=post.now) for name in ("own", "other")
    )
    story = Story(post, "run")
    store.send(story.rank, at=post.now, facts=wire.Facts(launcher_id="own"))
    story.play("hang")
    assert store.send(own, at=post.now).hang
    story.kill(exit_code=86, stopped_by="on-hang")
    story.restart()
    story.judge.judge_all(post.now)
    assert not store.send(own, at=post.now).hang

    store.send(story.rank, at=post.now, facts=wire.Facts(launcher_id="other"))
    story.settle()
    assert store.send(own, at=post.now).hang  # its ranks were not started again after all
    assert not store.send(other, at=post.now).hang
