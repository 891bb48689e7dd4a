"""Keeps the first message of each Slack thread current."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

from stallwatch_server.alerts import slack
from stallwatch_server.alerts.exchange import Patience
from stallwatch_server.alerts.sending import edit
from stallwatch_server.clock import now as steady_now
from stallwatch_server.settings import Route
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import alerts, threads
from stallwatch_server.store.records.outlines import Outline
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

INTERVAL_S = 1.25  # Slack allows 50 edits a minute
RETITLE_AFTER_S = 20.0
RETRY_S, RETRY_REFUSED_S = 5.0, 300.0
_GONE = ("message_not_found",)
_FROZEN = ("edit_window_closed", "cant_update_message", "channel_not_found", "is_archived")


class Editor:
    """It compares what is shown with what is so, and nothing has to tell it of a change."""

    def __init__(
        self,
        database: Database,
        writer: Writer,
        routes: Sequence[Route],
        server_url: str,
        clock: Callable[[], float] = steady_now,
        stopping: threading.Event | None = None,
    ) -> None:
        self._database = database
        self._writer = writer
        self._routes = {route.name: route for route in routes if route.slack_bot_token}
        self._server_url = server_url
        self._clock = clock
        self._patience = Patience(has_run_out=(stopping or threading.Event()).is_set)
        self._resting_until: dict[str, float] = {}  # by route or by thread

    def edit_one(self) -> None:
        now = self._clock()
        self._resting_until = {name: at for name, at in self._resting_until.items() if at > now}
        if not (names := self._routes.keys() - self._resting_until.keys()):
            return
        with self._database.read() as connection:
            outdated = [
                outline
                for outline in threads.maybe_outdated(connection, names, now)
                if outline.thread not in self._resting_until and _is_outdated(outline, now)
            ]
            if not outdated:
                return
            next_up = min(outdated, key=lambda outline: outline.shown_at or 0)
            thread, route = next_up.thread or "", self._routes[next_up.destination]
            shown = threads.first_message(connection, thread)
            loaded = alerts.by_keys(connection, [outline.key for outline in shown])
            all_clears = {
                outline.key: all_clear
                for outline in shown
                if outline.all_clear_key and not outline.finding_key
                for all_clear in alerts.by_keys(connection, [outline.all_clear_key])
            }
        self._resting_until[thread] = now + RETRY_REFUSED_S  # unless it turns out better
        content = slack.first_message(loaded, all_clears, self._server_url)
        outcome = edit(route, content, now, self._patience, thread)
        if outcome.error is not None:
            log.warning("a message to %s was not brought up to date: %s", route.name, outcome.error)
        if outcome.word in _GONE + _FROZEN:
            give_up = threads.forget if outcome.word in _GONE else threads.stop_editing
            self._writer.submit(lambda c: give_up(c, thread)).result()
        elif outcome.state == "sent":
            del self._resting_until[thread]
            self._writer.submit(lambda c: threads.record_shown(c, shown, thread, now)).result()
        elif outcome.state != "failed":  # unlike a post, an edit can be repeated
            del self._resting_until[thread]
            self._resting_until[route.name] = self._clock() + max(RETRY_S, outcome.retry_after_s)


def _is_outdated(outline: Outline, now: float) -> bool:
    was, is_now = (outline.shown or "").split(), threads.appearance(outline).split()
    may_retitle = now - (outline.shown_at or 0) >= RETITLE_AFTER_S
    return was != is_now if may_retitle else was[0] != is_now[0]
