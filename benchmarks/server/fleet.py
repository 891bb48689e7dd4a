"""Many ranks, each with a websocket of its own, played from one process."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import random
import resource
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from websockets.asyncio.client import ClientConnection, connect

from benchmarks.server.traffic import Rank
from stallwatch._core import wire

RUN_ID = "fleet"
JOINING_AT_ONCE = 128
ANSWER_LIMIT_S = 180


class Fleet:
    """The handle on that process."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel

    def delays_s(self) -> list[float]:
        """From sending to acknowledgement, since the last call. One still awaited counts too."""
        return list(self._ask(None))

    def hang(self, culprit: int) -> float:
        """Returns the onset, on the monotonic clock."""
        return float(self._ask(culprit))

    def _ask(self, order: int | None) -> Any:
        self._channel.send(order)
        if not self._channel.poll(ANSWER_LIMIT_S):
            raise TimeoutError("the ranks do not answer")
        return self._channel.recv()


@contextlib.contextmanager
def fleet_of(size: int, urls: Sequence[str], apart: bool = False) -> Iterator[Fleet]:
    """Yields once every rank has joined one of the servers. ``apart``, each is a run of its own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_play, args=(size, urls, apart, theirs)
    )
    process.start()
    theirs.close()
    try:
        (fleet := Fleet(ours)).delays_s()
        yield fleet
    finally:
        process.kill()
        process.join()


def _play(size: int, urls: Sequence[str], apart: bool, channel: Connection) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_Player(size, apart).play(urls, channel))


class _Player:
    def __init__(self, size: int, apart: bool) -> None:
        self._apart = apart
        self._ranks = [
            Rank(f"{RUN_ID}-{n}", n, 1) if apart else Rank(RUN_ID, n, size) for n in range(size)
        ]
        self._unanswered: list[deque[tuple[int, float]]] = [deque() for _ in range(size)]
        self._delays_s: list[float] = []
        self._origin = time.monotonic()
        self._culprit, self._onset = -1, float("inf")

    async def play(self, urls: Sequence[str], channel: Connection) -> None:
        door = asyncio.Semaphore(JOINING_AT_ONCE)
        joins = (self._join(rank, urls[rank.number % len(urls)], door) for rank in self._ranks)
        links = list(zip(self._ranks, await asyncio.gather(*joins), strict=True))
        asyncio.get_running_loop().add_reader(channel, self._obey, channel)
        await asyncio.gather(*(work(*link) for link in links for work in (self._send, self._hear)))

    def _obey(self, channel: Connection) -> None:
        now = time.monotonic()
        if (culprit := channel.recv()) is None:
            awaited_s = [now - at for sent in self._unanswered for _, at in sent]
            channel.send(self._delays_s + awaited_s)
            self._delays_s = []
        else:
            self._culprit, self._onset = culprit, now
            channel.send(now)

    async def _join(self, rank: Rank, url: str, door: asyncio.Semaphore) -> ClientConnection:
        async with door:
            link = await connect(
                url.replace("http", "ws") + wire.INGEST_PATH,
                compression=None,
                proxy=None,
                open_timeout=ANSWER_LIMIT_S,
            )
            await link.send(wire.encode(rank.hello(time.monotonic() - self._origin)))
            await link.recv()
        return link

    async def _send(self, rank: Rank, link: ClientConnection) -> None:
        due = time.monotonic() + random.Random(rank.number).random()
        while True:
            await asyncio.sleep(due - time.monotonic())
            due, now = due + 1, time.monotonic()
            at_s = now - self._origin
            if now < self._onset or (self._apart and rank.number != self._culprit):
                batch = rank.training(at_s)
            else:
                rank.step = self._last_step
                batch = rank.hanging(at_s, now - self._onset, rank.number == self._culprit)
            self._unanswered[rank.number].append((rank.seq, now))
            await link.send(wire.encode(batch))

    @property
    def _last_step(self) -> int:
        return self._ranks[self._culprit].step

    async def _hear(self, rank: Rank, link: ClientConnection) -> None:
        sent = self._unanswered[rank.number]
        while isinstance(ack := wire.decode_from_server(await link.recv(False)), wire.Ack):
            while sent and sent[0][0] <= ack.seq:
                self._delays_s.append(time.monotonic() - sent.popleft()[1])
        raise RuntimeError(f"the server said {ack}")
