"""Keeps what was read from a database in memory, for as long as someone keeps asking for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from typing import Generic, TypeVar

import sqlalchemy as sa

T = TypeVar("T")
FORGET_AFTER_S, COSTLY_FORGET_AFTER_S = 30.0, 300.0


class IdleCache(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By how long they are kept, and in each the oldest first.
        self._entries: dict[float, dict[Hashable, tuple[float, T]]] = {}

    def get(self, connection: sa.Connection, key: Hashable) -> T | None:
        with self._lock:
            found = (entries.get((connection.engine, key)) for entries in self._entries.values())
            return next((entry[1] for entry in found if entry), None)

    def put(
        self, connection: sa.Connection, key: Hashable, value: T | None, is_costly: bool = False
    ) -> None:
        """None removes the entry. A costly one is asked for more rarely, and so is kept longer."""
        now = time.monotonic()
        with self._lock:
            for kept_s, entries in self._entries.items():
                entries.pop((connection.engine, key), None)
                while entries and now - entries[oldest := next(iter(entries))][0] > kept_s:
                    del entries[oldest]
            if value is not None:
                kept_s = COSTLY_FORGET_AFTER_S if is_costly else FORGET_AFTER_S
                self._entries.setdefault(kept_s, {})[connection.engine, key] = (now, value)
