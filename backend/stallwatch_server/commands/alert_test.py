"""`stallwatch alert-test`: a sample alert to each destination that the environment names."""

from __future__ import annotations

import argparse
import time

from stallwatch._cli.support import CommandError, local_server
from stallwatch._core.addresses import PREFIX
from stallwatch._core.findings import Finding, Location, Suspect
from stallwatch_server import links
from stallwatch_server.alerts import slack, webhook
from stallwatch_server.alerts.exchange import Patience
from stallwatch_server.alerts.sending import send
from stallwatch_server.commands.configuration import read_settings
from stallwatch_server.store.records.alerts import Alert
from stallwatch_server.store.records.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("route", nargs="?", help="the route to try (default: all)")


def main(arguments: argparse.Namespace) -> int:
    settings = read_settings({})
    routes = [route for route in settings.routes if arguments.route in (None, route.name)]
    if not settings.routes:
        raise CommandError(
            f"no destination is set; set {PREFIX}SLACK_WEBHOOK, {PREFIX}SLACK_BOT_TOKEN, "
            f"{PREFIX}WEBHOOK or {PREFIX}ALERT_ROUTES as for the server"
        )
    if not routes:
        names = ", ".join(route.name for route in settings.routes)
        raise CommandError(f"no route has that name; there are: {names}")
    server_url = local_server.public_url(links.public_url(settings, settings.port))
    failures = 0
    for route in routes:
        sample = _sample(time.time())
        content = (
            slack.message([sample], server_url)
            if route.is_slack
            else webhook.message(sample, server_url)
        )
        outcome = send(route, content, time.time(), Patience())
        has_left = outcome.state in ("sent", "unconfirmed")
        print(f"{route.name}: {'' if has_left else 'not sent: '}{outcome.error or 'sent'}")
        failures += outcome.error is not None
    return 1 if failures else 0


def _sample(now: float) -> Alert:
    finding = Finding(
        id="sample",
        rule="hang",
        kind="hang",
        cause="stuck_rank",
        severity="critical",
        state="open",
        title="This is a test. A real alert reads: Rank 3 is stuck in backward",
        advice="Nothing is wrong. Someone ran `stallwatch alert-test`; the link leads to no run.",
        evidence={"stalled_s": 45, "gpu_hours_lost": 0.1},
        suspects=[Suspect(rank=3, host="node-1", gpu=3)],
        location=Location("train.py", 42, "train", "loss.backward()"),
        opened_at=now,
        confirmed_at=now,
    )
    run = Run(0, "sample", "sample run", "default", None, "hung", 8, 1200, now, now)
    return Alert(int(now), "opened", now, run, finding)
