"""What a version sent and stored, kept in ``tests/compatibility/formats``."""

import contextlib
import lzma

import msgspec

from support.agents import agent
from support.basics import ROOT

FORMATS = ROOT / "tests/compatibility/formats"
IN_PARCELS = "in-parcels"  # a second run, in the databases from format 5 on
RUN_ID = "kept"


def read_conversation(folder):
    """[connection, sender, payload] for each message, in the order in which they passed."""
    return msgspec.msgpack.decode(lzma.decompress((folder / "conversation.xz").read_bytes()))


def say_again(server, conversation):
    """Sends the agents' very bytes. Returns the server's answers as plain dictionaries."""
    answers, links = [], {}
    with contextlib.ExitStack() as stack:
        for number, sender, payload in conversation:
            if sender == "agent":
                if number not in links:
                    links[number] = stack.enter_context(agent(server)).connection
                links[number].send(payload)
                answers.append(msgspec.msgpack.decode(links[number].recv(30)))
    return answers


def public_view(server):
    steps = server.http.get(f"/api/v1/runs/{RUN_ID}/steps.csv").raise_for_status()
    return {
        "run": server.run(RUN_ID),
        "findings": server.alarms(RUN_ID),
        "steps": steps.text.splitlines(),
    }
