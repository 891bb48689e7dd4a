"""How a job's processes tell `stallwatch run` on their node that the agent has reached them."""

from __future__ import annotations

import _socket  # `socket` would add milliseconds to the start of every Python
import contextlib
import os

from stallwatch._monitor.switches import UNDER_RUN

ARMED, REPORTS = b"armed", b"reports"


def address(launcher_id: str) -> str:
    """In Linux's abstract namespace, so it needs no file."""
    return f"\0stallwatch-roll-call-{launcher_id}"


def answer(word: bytes) -> None:
    if launcher_id := os.environ.get(UNDER_RUN):
        kind = _socket.AF_UNIX, _socket.SOCK_DGRAM
        with contextlib.suppress(OSError), contextlib.closing(_socket.socket(*kind)) as sender:
            sender.setblocking(False)
            sender.sendto(b"%s %d" % (word, os.getpid()), address(launcher_id))
