"""Sends the alerts that wait in the database, and tries again where that may help."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from stallwatch_server.alerts.sending import Outcome, send
from stallwatch_server.clock import now as steady_now
from stallwatch_server.settings import Route
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import alerts, telling
from stallwatch_server.store.records.alerts import Alert
from stallwatch_server.store.records.endings import ending_of
from stallwatch_server.store.writer import Writer

log = logging.getLogger(__name__)

CLAIM_S = 40.0  # longer than any try; after it, another server takes over from one that died
LONGEST_WAIT_S = 300.0
SLACK_INTERVAL_S = 1.0  # Slack's own limit
DIGEST_FROM = 4  # alerts that wait together
STORM_ALERTS, STORM_WINDOW_S, STORM_INTERVAL_S = 10, 60.0, 30.0


class Dispatcher:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        routes: Sequence[Route],
        server_url: str,
        clock: Callable[[], float] = steady_now,
    ) -> None:
        self._database = database
        self._writer = writer
        self._routes = routes
        self._server_url = server_url
        self._clock = clock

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

    def deliver(self, route: Route) -> None:
        """Sends the next message, if the destination is free. Its alerts keep their order."""
        with self._database.read() as connection:
            if not alerts.is_due(connection, route.name, self._clock()):
                return
        batch = self._writer.submit(lambda connection: self._claim(connection, route)).result()
        if not batch:
            return
        try:
            batch = [self._with_ending(alert) if alert.is_end else alert for alert in batch]
            outcome = send(route, batch, self._server_url, self._clock())
        except sa.exc.OperationalError:
            raise  # the claim runs out, and it is tried again
        except Exception as error:  # one alert must not block those behind it
            log.exception("could not compose an alert")
            outcome = Outcome(f"could not be composed ({type(error).__name__})")
        if outcome.error is not None:
            outlook = "trying again later" if outcome.may_retry else "giving up"
            log.warning("an alert did not reach %s: %s; %s", route.name, outcome.error, outlook)
        self._writer.submit(lambda c: self._record(c, route, batch, outcome)).result()

    def _with_ending(self, alert: Alert) -> Alert:
        with self._database.read() as connection:
            return replace(alert, ending=ending_of(connection, alert.run, alert.created_at))

    def _claim(self, connection: sa.Connection, route: Route) -> list[Alert]:
        waiting = alerts.claim(connection, route.name, self._clock(), CLAIM_S)
        fold = route.slack and (len(waiting) >= DIGEST_FROM or self._in_storm(connection, route))
        return waiting if fold else waiting[:1]

    def _in_storm(self, connection: sa.Connection, route: Route) -> bool:
        since = self._clock() - STORM_WINDOW_S
        return alerts.sent_since(connection, route.name, since) >= STORM_ALERTS

    def _record(
        self, connection: sa.Connection, route: Route, batch: list[Alert], outcome: Outcome
    ) -> None:
        now = self._clock()
        state = "sent" if outcome.error is None else "waiting" if outcome.may_retry else "failed"
        alerts.record(connection, batch, state, outcome.error, now)
        failures, rest_s = 0, 0.0
        if outcome.may_retry:
            failures = alerts.failures_in_a_row(connection, route.name) + 1
            rest_s = max(min(2.0 ** min(failures - 1, 30), LONGEST_WAIT_S), outcome.retry_after_s)
        elif route.slack:
            rest_s = STORM_INTERVAL_S if self._in_storm(connection, route) else SLACK_INTERVAL_S
        alerts.release(connection, route.name, now + rest_s, failures)
