"""A hundred runs crash or lose contact, while an unrelated one hangs."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch._core import wire
from support.agents import agent, hello
from support.basics import wait_for

RUNS = 100
STACK = [wire.Thread("MainThread", [wire.Frame("/srv/train.py", 42, "main")], "training")]


def hang_until_told(server, slack):
    """Gives the seconds from the onset to the message."""
    with agent(server, hello("unrelated")) as rank:
        onset, seq = time.monotonic(), 0
        while not any("*unrelated*" in message["text"] for message in slack.messages):
            quiet_s, seq = time.monotonic() - onset, seq + 1
            assert quiet_s < 90
            status = wire.Status(50, "backward", 250, quiet_s, quiet_s, quiet_s)
            status.slowest_s = {"backward": 0.3, "step": 0.5}
            stall = wire.Stall(50, 250, STACK) if quiet_s > 2 else None
            rank.ask(wire.Batch(quiet_s, seq, status=status, stall=stall))
            time.sleep(0.2)
        took_s = time.monotonic() - onset
        rank.ask(wire.Batch(took_s, seq + 1, ending=wire.Ending(exit_code=0)))
    return took_s


def report_from_all(server, greetings, seq, reports_of):
    def report(greeting):
        with agent(server, greeting) as rank:
            rank.ask(wire.Batch(seq, seq, status=wire.Status(7), **reports_of(greeting)))

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(report, greetings))


def crash(greeting):
    error = wire.Error("RuntimeError", f"the index of /data/{greeting.process_id} is unreadable")
    return {"ending": wire.Ending(exit_code=1, error=error)}


@pytest.mark.parametrize("storm", ["crash", "lose contact"])
def test_one_message_for_the_shared_cause_and_the_hang_in_full(storm, new_server, slack):
    server = new_server(STALLWATCH_SLACK_WEBHOOK=slack.url, STALLWATCH_NO_CONTACT_AFTER=2)
    greetings = [hello(f"job-{number}", host=f"node-{number}") for number in range(RUNS)]

    def about(name):
        return [message["text"] for message in slack.messages if name in message["text"]]

    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(hang_until_told, server, slack)
        if storm == "crash":
            time.sleep(6)  # so that the hang is found in the midst of it
        report_from_all(server, greetings, 1, crash if storm == "crash" else lambda greeting: {})
        print(f"The hang was told {hanging.result():.1f} s after its onset")
    hang = about("*unrelated*")[0]
    assert "*Line:* `/srv/train.py:42`" in hang
    assert "*Fix:*" in hang
    assert "job-" not in hang
    [shared] = wait_for(lambda: about("job-"))
    assert f"*{RUNS} runs*" in shared
    assert ("is unreadable" if storm == "crash" else "Out of contact") in shared
    assert shared.count("job-") > RUNS
    if storm == "lose contact":
        report_from_all(server, greetings, 2, lambda greeting: {"ending": wire.Ending(exit_code=0)})
        [all_clear] = wait_for(lambda: about("job-")[1:])
        assert f"*{RUNS} runs*" in all_clear
