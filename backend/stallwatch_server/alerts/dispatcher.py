"""Sends the alerts that wait in the database, and tries again where that may help."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from stallwatch_server.alerts import batching, exchange, slack, webhook
from stallwatch_server.alerts.batching import Batch
from stallwatch_server.alerts.sending import UNANSWERED, Outcome, send
from stallwatch_server.clock import now as steady_now
from stallwatch_server.settings import Route
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import alerts, telling, threads, undelivered
from stallwatch_server.store.records.alerts import Alert, Destination
from stallwatch_server.store.records.endings import ending_of
from stallwatch_server.store.records.outlines import Outline, outlines
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

CLAIM_S = exchange.LIMIT_S + 10  # after it, another server takes over from one that died
LONGEST_WAIT_S = 60.0
RETRY_REFUSED_S = 300.0
SLACK_INTERVAL_S = 1.0  # Slack's own limit
BUSY_MESSAGES, BUSY_WINDOW_S = 10, 60.0
_RECENT_RUNS_S = 300.0
_NO_THREAD = (
    "thread_not_found", "message_not_found", "cannot_reply_to_message", "invalid_thread_ts",
    "restricted_action_thread_locked", "restricted_action_non_threadable_channel",
    "channel_not_found", "not_in_channel", "is_archived",  # the route may name another by now
)  # fmt: skip


class Dispatcher:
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
        self._routes = routes
        self._server_url = server_url
        self._clock = clock
        self._stopping = stopping or threading.Event()
        self._requeued_at: dict[str, float] = {}
        self._unrecorded: dict[str, Callable[[sa.Connection], None]] = {}

    def route_new(self) -> None:
        def wanted_by(alert: Alert) -> set[str]:
            if alert.server is not None:  # it delays the alerts of every project and severity
                general = [route for route in self._routes if route.projects is None]
                return {route.name for route in general or self._routes}
            about = (alert.run.project, alert.severity, alert.is_end)
            return {route.name for route in self._routes if route.wants(*about)}

        now = self._clock()
        with self._database.read() as connection:
            needed = telling.need_routing(connection, now)
        if needed:
            self._writer.submit(lambda c: telling.route(c, wanted_by, now)).result()

    def deliver(self, route: Route) -> bool:
        """Sends the next message, if the destination is free. Says whether it tried."""
        if route.name not in self._requeued_at:
            exchange.warm_up()
        self._record_last_try(route)
        self._requeue_refused(route)
        if self._stopping.is_set() or (batch := self._next_batch(route)) is None:
            return False
        claimed = self._writer.submit(
            lambda c: alerts.claim(c, route.name, batch.keys, self._clock(), CLAIM_S)
        )
        if not claimed.result():
            return False
        try:
            outcome = self._send(route, batch)
        except sa.exc.OperationalError:
            raise  # the claim runs out, and it is tried again
        except Exception as error:  # one alert must not block those behind it
            log.exception("could not compose an alert")
            outcome = Outcome("failed", f"could not be composed ({type(error).__name__})")
        if outcome.error is not None:
            log.warning("an alert may not have reached %s: %s", route.name, outcome.error)
        self._unrecorded[route.name] = lambda c: self._record(c, route, batch, outcome)
        self._record_last_try(route)
        return True

    def _record_last_try(self, route: Route) -> None:
        """It is kept until the database takes it, or a message that was sent would go again."""
        if record := self._unrecorded.get(route.name):
            self._writer.submit(record).result()
            del self._unrecorded[route.name]

    def _requeue_refused(self, route: Route) -> None:
        """At the start, since the settings may have been mended, and then now and again."""
        now, last = self._clock(), self._requeued_at.get(route.name)
        if last is not None and now - last < RETRY_REFUSED_S:
            return
        with self._database.read() as connection:
            keys = undelivered.still_news(connection, route.name, now)
            is_failing = alerts.destination_named(connection, route.name).failures > 0
        if keys:
            self._writer.submit(lambda c: undelivered.requeue(c, keys, now)).result()
        if is_failing and last is None:
            self._writer.submit(lambda c: undelivered.end_back_off(c, [route.name], now)).result()
        self._requeued_at[route.name] = now

    def _next_batch(self, route: Route) -> Batch | None:
        now = self._clock()
        with self._database.read() as connection:
            if not alerts.is_due(connection, route.name, now):
                return None
            waiting = outlines(connection, alerts.waiting_for(route.name))
            habits = self._habits(connection, route, now)
        waiting = self._set_aside(waiting, "muted", lambda alert: alert.is_muted)
        waiting = self._set_aside(waiting, "parked", lambda alert: alert.is_orphan)
        return batching.next_batch(waiting, habits, now)

    def _set_aside(
        self, waiting: list[Outline], state: str, applies: Callable[[Outline], bool]
    ) -> list[Outline]:
        if keys := [alert.key for alert in waiting if applies(alert)]:
            now = self._clock()
            self._writer.submit(lambda c: alerts.record(c, keys, state, None, now)).result()
        return [alert for alert in waiting if not applies(alert)]

    def _habits(self, connection: sa.Connection, route: Route, now: float) -> batching.Habits:
        if not route.is_slack:
            return batching.Habits()
        return batching.Habits(
            shares=True,
            gathers=alerts.has_runs(connection, batching.SHARED_FROM, now - _RECENT_RUNS_S),
            digests=route.slack_bot_token is None,  # there, each incident has its own thread
            is_busy=alerts.messages_since(connection, route.name, now - BUSY_WINDOW_S)
            >= BUSY_MESSAGES,
        )

    def _send(self, route: Route, batch: Batch) -> Outcome:
        def note_unanswered() -> None:
            """If this server dies now, no other sends the message again."""
            now = self._clock()
            self._writer.submit(
                lambda c: alerts.record(c, batch.keys, "unconfirmed", UNANSWERED, now)
            )

        with self._database.read() as connection:
            loaded = [
                replace(alert, ending=ending_of(connection, alert.run, alert.created_at))
                if alert.is_end
                else alert
                for alert in alerts.by_keys(connection, batch.keys)
            ]
        if not loaded:  # its run was deleted meanwhile
            return Outcome()
        patience = exchange.Patience(has_run_out=self._stopping.is_set)
        if route.is_slack:
            patience = replace(patience, on_slow=note_unanswered)
        content = self._content(route, batch, loaded)
        return send(route, content, self._clock(), patience, _thread_of(route, batch))

    def _content(self, route: Route, batch: Batch, loaded: list[Alert]) -> dict[str, Any]:
        if not route.is_slack:
            return webhook.message(loaded[0], self._server_url)
        if batch.is_digest:
            return slack.digest(loaded, self._server_url)
        if _begins_thread(route, batch):
            return slack.first_message(loaded, {}, self._server_url)
        is_back = batch.alerts[0].is_alarm and _thread_of(route, batch)  # the channel must hear
        return slack.message(loaded, self._server_url) | (
            {"reply_broadcast": True} if is_back else {}
        )

    def _record(
        self, connection: sa.Connection, route: Route, batch: Batch, outcome: Outcome
    ) -> None:
        now, thread = self._clock(), _thread_of(route, batch)
        if thread and outcome.word in _NO_THREAD:
            threads.forget(connection, thread)
            outcome = replace(outcome, state="waiting")
        elif thread and outcome.state == "sent":
            threads.record_reply(connection, batch.keys, thread)
        elif outcome.thread and _begins_thread(route, batch):
            # No all-clear was composed into it, even if one was waiting.
            shown = [replace(alert, all_clear_key=None) for alert in batch.alerts]
            threads.record_shown(connection, shown, outcome.thread, now)
        alerts.record(connection, batch.keys, outcome.state, outcome.error, now)
        if outcome.state in ("sent", "unconfirmed"):
            undelivered.unpark(connection, [a.all_clear_key or 0 for a in batch.alerts], now)
        before = alerts.destination_named(connection, route.name)
        failures, rest_s = 0, SLACK_INTERVAL_S if route.is_slack else 0.0
        if outcome.state == "waiting":
            failures = before.failures + 1
            rest_s = max(min(2.0 ** min(failures - 1, 30), LONGEST_WAIT_S), outcome.retry_after_s)
        elif outcome.state == "sent" and before.error is not None:  # it works again
            keys = undelivered.still_news(connection, route.name, now)
            undelivered.requeue(connection, keys, now)
        alerts.release(connection, route.name, now + rest_s, Destination(failures, outcome.error))


def _thread_of(route: Route, batch: Batch) -> str | None:
    return batch.alerts[0].replies_to if route.slack_bot_token else None


def _begins_thread(route: Route, batch: Batch) -> bool:
    return bool(route.slack_bot_token and batch.alerts[0].is_alarm and not _thread_of(route, batch))
