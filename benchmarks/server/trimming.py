"""Cutting the size limit of a database that holds many small runs, while a rank reports."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from websockets.sync.client import connect

from benchmarks.figures import Figure
from benchmarks.processes import serving
from benchmarks.server.history import add_run, filling
from benchmarks.server.traffic import Rank
from stallwatch._core import wire
from stallwatch_server.store.database import Database
from stallwatch_server.store.schema import chunks
from stallwatch_server.store.series import retention

RUNS, STEPS, FINE_S = 5000, 300, 3
TARGET_S = 300


def measure(folder: Path) -> Iterator[Figure]:
    with filling(folder) as connection:
        for number in range(RUNS):
            add_run(connection, f"trial-{number}", 1, STEPS, FINE_S)
        aged = chunks.c.stored_at - retention.RULES_NEED_S
        connection.execute(chunks.update().values(stored_at=aged))
    with contextlib.closing(Database(f"sqlite:///{folder}/stallwatch.db")) as database:

        def stored_bytes() -> int:
            with database.read() as connection:
                return retention.stored_bytes(connection)

        full_bytes, rank, waits_s = stored_bytes(), Rank("live", 0, 1), [0.0]
        with (
            serving(folder, STALLWATCH_MAX_SIZE_GIB=str(full_bytes / 4 / 2**30)) as server,
            connect("ws" + server.url.removeprefix("http") + wire.INGEST_PATH, proxy=None) as link,
        ):
            began_at = time.monotonic()
            link.send(wire.encode(rank.hello()))
            link.recv()
            # The live rank adds a little all the time.
            while (
                stored_bytes() > 0.251 * full_bytes and time.monotonic() - began_at < 2 * TARGET_S
            ):
                sent_at = time.monotonic()
                link.send(wire.encode(rank.training(len(waits_s))))
                link.recv()
                waits_s.append(time.monotonic() - sent_at)
                time.sleep(1)
            took_s = time.monotonic() - began_at
    what = f"Cutting {RUNS:,} small runs of {full_bytes / 1e6:.0f} MB to a quarter"
    yield Figure(what, f"{took_s:.0f} s", f"{TARGET_S} s", took_s < TARGET_S)
    yield Figure("The slowest ack meanwhile", f"{max(waits_s):.2f} s")
