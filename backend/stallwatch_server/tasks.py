"""Work that the server repeats for as long as it runs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

import sqlalchemy as sa

from stallwatch_server.store.damage import DamageError
from stallwatch_server.store.database import reason_of

log = logging.getLogger(__name__)


class PeriodicTask:
    """Calls ``work`` on its own thread, resting ``interval_s`` between calls.

    Work that is done in slices returns True to be called again at once.
    """

    def __init__(
        self,
        name: str,
        interval_s: float,
        work: Callable[[], bool | None],
        *,
        first_after_s: float | None = None,
    ) -> None:
        self.name = name
        self.failing = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run,
            args=(first_after_s or interval_s, interval_s, work),
            name=name,
            daemon=True,
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, rest_s: float, interval_s: float, work: Callable[[], bool | None]) -> None:
        while not self._stopped.wait(rest_s):
            rest_s = interval_s
            try:
                while work() and not self._stopped.is_set():
                    pass
                self.failing = False
            except Exception as error:
                if not self.failing:
                    self._report(error)
                self.failing = True

    def _report(self, error: Exception) -> None:
        if isinstance(error, DamageError):
            log.info("the %s waits: %s", self.name, error.reason)  # the writer tells of it, once
        elif isinstance(error, sa.exc.OperationalError):
            log.error("the %s waits for the database: %s", self.name, reason_of(error))
        else:
            log.exception("the %s failed, and will try again", self.name)
