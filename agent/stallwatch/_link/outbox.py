"""Batches that the server has not yet acknowledged: the newest in memory, all of them on disk.

A batch goes to the spool only once it is late, so a job with a healthy server writes no file.
"""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stallwatch._core import wire
from stallwatch._guard import guarded, start_thread
from stallwatch._spool.spool import Spool

LATE_S = 0.5
KEPT_BYTES = 2**19  # in memory, of what is on disk too
MAX_BYTES = 16 * 2**20  # in memory, while the disk takes nothing
RETRY_S = 5.0


class _Entry(NamedTuple):
    seq: int
    payload: bytes
    put_at: float = 0.0


class Outbox:
    def __init__(self, spool: Spool, on_disk_error: Callable[[OSError], object]) -> None:
        self.last_seq = 0
        self.interval_s = 1  # as the server asks; a busy one also takes longer to answer
        self._spool, self._on_disk_error = spool, on_disk_error
        self._lock = threading.RLock()
        self._recent: deque[_Entry] = deque()
        self._recent_bytes = 0
        self._read_back: deque[_Entry] = deque()
        self._latest: dict[str, tuple[int, float, object]] = {}
        # Sequence numbers. Batches after `_read_to` and up to `_evicted_to` are on disk alone.
        self._acked = self._spooled_to = self._evicted_to = self._read_to = 0
        self._delivering = self._closing = self._overflowed = False
        self._urgent = self._discarding = False
        self._retry_at = 0.0
        self._wanted = threading.Event()
        self._thread = start_thread("spool", self._tend_spool)

    def __len__(self) -> int:
        return self.last_seq - self._acked

    @property
    def has_dropped(self) -> bool:
        return self._overflowed or self._spool.dropped

    @property
    def is_late(self) -> bool:
        with self._lock:
            return len(self) > 0 and (
                not self._recent or time.monotonic() - self._recent[0].put_at > self._late_s
            )

    def set_delivering(self, delivering: bool) -> None:
        """With no connection, waiting for an acknowledgement before writing is pointless."""
        self._delivering, self._urgent = delivering, not delivering
        self._wanted.set()

    def put(self, batch: wire.Batch) -> None:
        """Number the batch and keep it. Past the bounds, the oldest are dropped."""
        with self._lock:
            if self._discarding:
                return
            batch.seq = seq = self.last_seq + 1
            self._recent.append(_Entry(seq, wire.encode(batch), time.monotonic()))
            self._recent_bytes += len(self._recent[-1].payload)
            self.last_seq = seq
            for name in wire.REPORTS:
                if (report := getattr(batch, name)) is not None:
                    self._latest[name] = (seq, batch.at_s, report)
            while self._recent_bytes > MAX_BYTES and len(self._recent) > 1:
                self._overflowed |= self._recent[0].seq > self._spooled_to
                self._evict()
        self._wanted.set()

    def after(self, seq: int, window: int) -> list[tuple[int, bytes]]:
        """Of the oldest ``window`` batches, those that follow ``seq`` and are at hand."""
        with self._lock:
            in_order = itertools.chain(self._read_back, () if self._has_gap else self._recent)
            return [entry[:2] for entry in itertools.islice(in_order, window) if entry.seq > seq]

    def acknowledge(self, seq: int) -> None:
        with self._lock:
            self._acked = max(self._acked, min(seq, self.last_seq))
            while self._read_back and self._read_back[0].seq <= self._acked:
                self._read_back.popleft()
            while self._recent and self._recent[0].seq <= self._acked:
                self._evict()
        if self._spool or self._has_gap:
            self._wanted.set()

    def discard(self) -> None:
        """Nobody wants the run any more: drop what waits, on disk too, and all that follows."""
        with self._lock:
            self._discarding = True
            self.acknowledge(self.last_seq)

    def latest_reports(self, before_seq: int | None = None) -> list[bytes]:
        """The newest report of each kind, unnumbered, to go ahead of a backlog."""
        with self._lock:
            latest = sorted(self._latest.items(), key=lambda item: item[1][0])
        return [
            wire.encode(wire.Batch(at_s, **{name: report}))  # type: ignore[arg-type]
            for name, (seq, at_s, report) in latest
            if before_seq is None or seq < before_seq
        ]

    def close(self, limit_s: float) -> bool:
        """Write what is left. True if some of the run is now on disk."""
        self._closing = self._urgent = True
        self._retry_at = 0.0
        self._wanted.set()
        self._thread.join(limit_s)
        return bool(self._spool) and len(self) > 0

    @property
    def _late_s(self) -> float:
        return LATE_S * self.interval_s

    @property
    def _has_gap(self) -> bool:
        return max(self._read_to, self._acked) < self._evicted_to

    def _evict(self) -> None:
        entry = self._recent.popleft()
        self._recent_bytes -= len(entry.payload)
        self._evicted_to = entry.seq

    def _tend_spool(self) -> None:
        rest_s: float | None = None
        while True:
            self._wanted.wait(rest_s)
            self._wanted.clear()
            closing = self._closing
            rest_s = self._do_disk_work()
            if closing:
                return

    @guarded
    def _do_disk_work(self) -> float | None:
        """Returns the time until there is more to do, even if nothing changes."""
        self._spool.discard_to(self._acked)
        try:
            if self._delivering and not self._closing:
                self._read_ahead()
            return self._write_if_late()
        except OSError as error:
            self._on_disk_error(error)
            self._retry_at = time.monotonic() + RETRY_S
            return RETRY_S

    def _write_if_late(self) -> float | None:
        with self._lock:
            newest_first = itertools.takewhile(
                lambda entry: entry.seq > self._spooled_to, reversed(self._recent)
            )
            unwritten = list(newest_first)[::-1]
        if not unwritten:
            return None
        is_due = self._urgent or self._spooled_to > self._acked
        due_at = max(self._retry_at, 0.0 if is_due else unwritten[0].put_at + self._late_s)
        if (wait_s := due_at - time.monotonic()) > 0:
            return wait_s
        for seq, payload, _ in unwritten:
            self._spool.append(seq, payload, functools.partial(self.latest_reports, seq))
            self._spooled_to = seq
        with self._lock:
            while self._recent_bytes > KEPT_BYTES and self._recent[0].seq <= self._spooled_to:
                self._evict()
        return 0.0  # an acknowledgement may have come while the spool was still empty

    def _read_ahead(self) -> None:
        while self._has_gap and not self._read_back:
            evicted_to = self._evicted_to
            batches, last_seq = self._spool.read_after(max(self._read_to, self._acked))
            with self._lock:
                self._read_to = min(last_seq or evicted_to, evicted_to)
                wanted = (item for item in batches if self._acked < item[0] <= self._read_to)
                self._read_back.extend(itertools.starmap(_Entry, wanted))
