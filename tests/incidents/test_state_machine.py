"""Every event in every phase, and then every order of events."""

import dataclasses
import itertools
import re

import pytest

from stallwatch._core.findings import Finding
from stallwatch_server.incident import (
    Cleared,
    Ended,
    Explained,
    Held,
    Seen,
    advance,
    begin,
    phase_of,
)
from stallwatch_server.incident_wording import closing_words, lasted_s

WARNING = Finding(
    kind="hang", cause=None, severity="warning", title="", advice="", evidence={"stalled_s": 12}
)
EVENTS = {
    "seen": lambda now: Seen(WARNING),
    "seen, worse": lambda now: Seen(dataclasses.replace(WARNING, severity="critical")),
    "seen in the remains": lambda now: Seen(WARNING, is_live=False),
    "held": lambda now: Held(),
    "clear for a moment": lambda now: Cleared(wait_s=1000),
    "clear for long": lambda now: Cleared(),
    "explained": lambda now: Explained("another"),
    "job finished": lambda now: Ended("finished", now),
    "job killed": lambda now: Ended("stopped", now, "SIGTERM", stands=True),
    "trains again": lambda now: Ended("restarted", now),
}
ONGOING, LEFT, CLOSED = "ongoing", "left behind", "closed"
# From the phases ongoing and left behind: the next phase, and the word. Closed is for good.
TABLE = {
    "seen":                [(ONGOING, None),      (ONGOING, "opened")],
    "seen, worse":         [(ONGOING, "opened"),  (ONGOING, "opened")],
    "seen in the remains": [(ONGOING, None),      (LEFT, None)],
    "held":                [(ONGOING, None),      (LEFT, None)],
    "clear for a moment":  [(ONGOING, None),      (CLOSED, None)],
    "clear for long":      [(CLOSED, "resolved"), (CLOSED, None)],
    "explained":           [(CLOSED, "ended"),    (LEFT, None)],
    "job finished":        [(CLOSED, "ended"),    (LEFT, None)],
    "job killed":          [(LEFT, "ended"),      (LEFT, None)],
    "trains again":        [(CLOSED, "resolved"), (LEFT, None)],
}  # fmt: skip


def play(names, first=WARNING):
    """After each event, which comes a second after the last: its name, the finding and the word."""
    change = begin(first, 100)
    finding = change.finding
    yield "begun", finding, change.alert
    for now, name in enumerate(names, 101):
        change = advance(finding, EVENTS[name](now), now)
        finding = change.finding if change else finding
        yield name, finding, change and change.alert


@pytest.mark.parametrize("event", EVENTS)
def test_each_event_in_each_phase(event):
    def after(*names):
        *_, (_, finding, word) = play([*names, event])
        return phase_of(finding), word

    assert [after(), after("job killed")] == TABLE[event]
    assert after("clear for long") == after("job killed", "clear for long") == (CLOSED, None)


def test_every_order_of_events_keeps_the_promises():
    for names in itertools.product(EVENTS, repeat=4):
        story = list(play(names))
        last = story[-1][1]
        words = "".join(word[0] for *_, word in story if word)
        # A closing follows an opening, once, and exactly when the fault no longer goes on.
        assert re.fullmatch("(o+[re])*o*", words), names
        assert words.endswith("o") == (phase_of(last) == ONGOING), names
        assert (closing_words(last) is None) == (phase_of(last) == ONGOING), names
        for name, finding, word in story:
            assert word != "resolved" or name in ("clear for long", "trains again"), names
            assert (finding.id, finding.began_at) == (last.id, 88), names
        if phase_of(last) != ONGOING:
            assert last.evidence["stalled_s"] == lasted_s(last, 10_000), names
            told = next(finding for _, finding, word in reversed(story) if word)
            assert closing_words(last) == closing_words(told), names


def test_no_order_of_events_tells_anyone_of_mere_information():
    info = dataclasses.replace(WARNING, severity="info")
    mild = [name for name in EVENTS if not name.startswith("seen")]
    for names in itertools.product(mild, repeat=3):
        assert not any(word for *_, word in play(names, info)), names


@pytest.mark.parametrize(
    ("looks", "words"),
    [
        ("w....", "O...R"),
        ("w..w..w..", "O........"),
        ("whhh....", "O......R"),
        ("w..h...", "O......"),
    ],
)
def test_an_all_clear_must_last(looks, words):
    events = {"w": Seen(WARNING), "h": Held(), ".": Cleared(wait_s=3)}
    finding, told = begin(WARNING, 0).finding, "O"
    for now, letter in enumerate(looks[1:], 1):
        change = advance(finding, events[letter], now)
        finding = change.finding if change else finding
        told += change.alert[0].upper() if change and change.alert else "."
    assert told == words


@pytest.mark.parametrize(("clear_s", "closed_as"), [(2, "finished"), (25, "recovered")])
def test_a_fault_that_had_gone_before_the_end_does_not_mark_the_run(clear_s, closed_as):
    clearing = advance(begin(WARNING, 0).finding, Cleared(wait_s=30), 50).finding
    ended = advance(clearing, Ended("finished", 50 + clear_s), 60 + clear_s).finding
    assert ended.closed_as == closed_as
