"""Many ranks, played from one process."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import math
import multiprocessing
import random
import resource
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from websockets.asyncio.client import ClientConnection, connect

from benchmarks.server.traffic import GPUS_PER_HOST, STEPS_PER_S, Rank
from stallwatch._core import bundles, pacing, wire
from stallwatch._core.limits import DEFAULT_STALL_AFTER_S

RUN_ID = "fleet"
JOINING_AT_ONCE = 128
ANSWER_LIMIT_S = 180
LOOK_AFTER_S, ENTRIES_AFTER_S = 2.0, 0.25  # as in the agent's watchdog


class Shape(NamedTuple):
    ranks: int
    # Who has a connection: each host's relay, each rank, or each rank as a run of its own.
    links: Literal["hosts", "ranks", "runs"] = "hosts"
    steps_per_s: int = STEPS_PER_S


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
def fleet_of(shape: Shape, urls: Sequence[str]) -> Iterator[Fleet]:
    """Yields once every rank has joined one of the servers."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_play, args=(shape, urls, theirs))
    process.start()
    theirs.close()
    try:
        (fleet := Fleet(ours)).delays_s()
        yield fleet
    finally:
        process.kill()
        process.join()


def _play(shape: Shape, urls: Sequence[str], channel: Connection) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # its pauses would pass for the server's
    asyncio.run(_Player(shape).play(urls, channel))


class _Player:
    def __init__(self, shape: Shape) -> None:
        self._shape, pace = shape, shape.steps_per_s
        world_size = 1 if shape.links == "runs" else shape.ranks
        self._is_small = world_size <= pacing.DETAILED_RANKS
        self._longest_s = pacing.longest_interval_s(world_size)
        self._interval_s = 1  # until a server asks for more
        self._ranks = [
            Rank(f"{RUN_ID}-{n}" if shape.links == "runs" else RUN_ID, n, world_size, pace)
            for n in range(shape.ranks)
        ]
        # By process id: the number of each batch, and when it was sent.
        self._unanswered = {rank.process_id: deque[tuple[int, float]]() for rank in self._ranks}
        self._delays_s: list[float] = []
        self._origin = time.monotonic()
        self._joined, self._all_joined = 0, asyncio.Event()
        self._culprit, self._training_since, self._onset = -1, math.inf, math.inf

    async def play(self, urls: Sequence[str], channel: Connection) -> None:
        door, size = asyncio.Semaphore(JOINING_AT_ONCE), 1
        if self._shape.links == "hosts":
            size = GPUS_PER_HOST
        groups = [self._ranks[first : first + size] for first in range(0, len(self._ranks), size)]
        links = (self._link(own, urls[n % len(urls)], door) for n, own in enumerate(groups))
        await asyncio.gather(self._begin_training(channel), *links)

    async def _begin_training(self, channel: Connection) -> None:
        await self._all_joined.wait()
        self._training_since = time.monotonic()
        asyncio.get_running_loop().add_reader(channel, self._obey, channel)

    def _obey(self, channel: Connection) -> None:
        now = time.monotonic()
        if (culprit := channel.recv()) is None:
            awaited_s = [now - at for sent in self._unanswered.values() for _, at in sent]
            channel.send(self._delays_s + awaited_s)
            self._delays_s = []
        else:
            self._culprit, self._onset = culprit, now
            channel.send(now)

    async def _link(self, ranks: list[Rank], url: str, door: asyncio.Semaphore) -> None:
        async with door:
            link = await connect(
                url.replace("http", "ws") + wire.INGEST_PATH,
                compression=None,
                proxy=None,
                open_timeout=ANSWER_LIMIT_S,
            )
            for rank in ranks:
                await link.send(wire.encode(rank.hello(time.monotonic() - self._origin)))
            for _ in ranks:
                await link.recv()
        self._joined += len(ranks)
        if self._joined == len(self._ranks):
            self._all_joined.set()
        await asyncio.gather(self._report(ranks, link), self._hear(ranks[0].process_id, link))

    async def _report(self, ranks: list[Rank], link: ClientConnection) -> None:
        """At the pace of the real agent, whose thread wakes once a second."""
        chance = random.Random(ranks[0].number)
        tick, due = chance.randrange(pacing.LONGEST_INTERVAL_S), time.monotonic() + chance.random()
        has_looked = False
        while True:
            await asyncio.sleep(due - time.monotonic())
            tick, due = tick + 1, due + 1
            hung_s = time.monotonic() - self._onset
            if self._shape.links == "runs" and ranks[0].number != self._culprit:
                hung_s = -math.inf
            if hung_s >= LOOK_AFTER_S and not has_looked:
                has_looked = True
                await self._send(ranks, link, hung_s, with_entries=False)
                await asyncio.sleep(ENTRIES_AFTER_S)
                await self._send(ranks, link, hung_s + ENTRIES_AFTER_S, with_entries=True)
            elif tick % self._interval_s == 0 or (has_looked and self._is_small):
                await self._send(ranks, link, hung_s)
            elif 0 <= hung_s - DEFAULT_STALL_AFTER_S < 1 and (
                stuck := [rank for rank in ranks if rank.number == self._culprit]
            ):
                await self._send(stuck, link, hung_s)  # it has passed its own limit

    async def _send(
        self,
        ranks: list[Rank],
        link: ClientConnection,
        hung_s: float,
        with_entries: bool | None = None,
    ) -> None:
        """``with_entries`` is None where no stacks are sent."""
        now, bundler = time.monotonic(), bundles.Bundler() if self._shape.links == "hosts" else None
        trained_s = max((now if hung_s < 0 else self._onset) - self._training_since, 0)
        at_s, step = now - self._origin, int(trained_s * self._shape.steps_per_s)
        for rank in ranks:
            rank.interval_s = self._interval_s
            if hung_s < 0:
                # Whole seconds of steps, so that few sizes of table have to be made up.
                pace = self._shape.steps_per_s
                seconds = min((step - rank.step) // pace, self._longest_s + 1)
                batch = rank.training(at_s, seconds, bundler)
            else:
                rank.step, is_culprit = step, rank.number == self._culprit
                stall = None if with_entries is None else rank.stall(is_culprit, with_entries)
                batch = rank.hanging(at_s, hung_s, is_culprit, stall, bundler)
            self._unanswered[rank.process_id].append((rank.seq, now))
        await link.send(wire.encode(batch if bundler is None else bundler.bundle()))

    async def _hear(self, first_id: str, link: ClientConnection) -> None:
        while True:
            answer, now = wire.decode_from_server(await link.recv(False)), time.monotonic()
            if not isinstance(answer, (wire.Ack, wire.Acks)):
                raise RuntimeError(f"the server said {answer}")
            for ack in answer.acks if isinstance(answer, wire.Acks) else [answer]:
                self._interval_s = min(ack.interval_s, self._longest_s)
                sent = self._unanswered[ack.process_id or first_id]
                while sent and sent[0][0] <= ack.seq:
                    self._delays_s.append(now - sent.popleft()[1])
