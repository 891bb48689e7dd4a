"""One try at one destination."""

from __future__ import annotations

import contextlib
import email.utils
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from stallwatch_server.alerts import webhook
from stallwatch_server.alerts.exchange import Exchange, Patience, post
from stallwatch_server.settings import Route

UNANSWERED = "sent, but not answered"
_LONGEST_RETRY_AFTER_S = 3600.0
_JSON = {"Content-Type": "application/json"}
# Slack explains itself in one word. Anything else may quote the URL or the token.
_WORD = re.compile("[a-z_]{1,50}")
_PASSING = (
    "ratelimited", "rate_limited", "service_unavailable", "internal_error", "fatal_error",
    "request_timeout", "org_login_required", "team_added_to_org",
)  # fmt: skip
_REMEDIES = {
    "not_in_channel": "invite the app to the channel",
    "channel_not_found": "check the channel, and invite the app to it",
    "missing_scope": "give the app the scope chat:write",
    "invalid_auth": "check the bot token",
}


@dataclass(frozen=True)
class Outcome:
    state: Literal["sent", "waiting", "failed", "unconfirmed"] = "sent"  # of the alert, from now on
    error: str | None = None  # never holds a secret
    retry_after_s: float = 0.0
    word: str | None = None  # the Web API's own, for the error
    thread: str | None = None  # the one that this message could begin


class _Answer(msgspec.Struct):
    ok: bool
    error: str = ""
    channel: str = ""
    ts: str = ""


def send(
    route: Route, content: dict[str, Any], now: float, patience: Patience, thread: str | None = None
) -> Outcome:
    if route.slack_bot_token is not None:
        channel, _, ts = thread.partition(" ") if thread else (route.channel, "", "")
        place = {"channel": channel} | ({"thread_ts": ts} if ts else {})
        bare = {"unfurl_links": False, "unfurl_media": False}
        return _call(route, "chat.postMessage", content | place | bare, now, patience)
    body, headers = msgspec.json.encode(content), _JSON
    if route.secret is not None:
        secret = route.secret.get_secret_value()
        headers = headers | webhook.signature_headers(content["id"], body, secret, now)
    exchange = post(route.url, body, headers, patience, needs_body=False)
    return _trouble(route, exchange, now) or Outcome()


def edit(
    route: Route, content: dict[str, Any], now: float, patience: Patience, thread: str
) -> Outcome:
    """Replaces the thread's first message."""
    channel, _, ts = thread.partition(" ")
    place = {"channel": channel, "ts": ts, "parse": "none"}  # not the default here
    return _call(route, "chat.update", content | place, now, patience)


def _call(
    route: Route, method: str, arguments: dict[str, Any], now: float, patience: Patience
) -> Outcome:
    """Slack's Web API answers most errors with HTTP 200."""
    assert route.slack_bot_token is not None
    headers = {
        "Content-Type": "application/json; charset=utf-8",
        "Authorization": f"Bearer {route.slack_bot_token.get_secret_value()}",
    }
    url, body = f"{route.url.rstrip('/')}/{method}", msgspec.json.encode(arguments)
    exchange = post(url, body, headers, patience, needs_body=True)
    if trouble := _trouble(route, exchange, now):
        return trouble
    try:
        answer = msgspec.json.decode(exchange.body, type=_Answer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        if exchange.is_cut_short or exchange.fault:
            return Outcome("unconfirmed", UNANSWERED)
        return Outcome("failed", "the answer is not from Slack's Web API")
    if answer.ok:
        thread = f"{answer.channel} {answer.ts}"
        return Outcome(thread=thread if re.fullmatch(r"\w+ [\d.]+", thread) else None)
    word = answer.error if _WORD.fullmatch(answer.error) else "refused"
    error = f"{word} ({_REMEDIES[word]})" if word in _REMEDIES else word
    state: Literal["waiting", "failed"] = "waiting" if word in _PASSING else "failed"
    return Outcome(state, error, _retry_after_s(exchange.headers.get("Retry-After", ""), now), word)


def _trouble(route: Route, exchange: Exchange, now: float) -> Outcome | None:
    if (status := exchange.status) is None:
        # Slack cannot tell a second try from a second message. A webhook can, by its id.
        if route.is_slack and exchange.has_left and exchange.is_cut_short:
            return Outcome("unconfirmed", UNANSWERED)
        return Outcome("waiting", f"no answer ({exchange.fault or 'timed out'})")
    if 200 <= status < 300:
        return None
    word = exchange.body.decode(errors="replace").strip()
    error = f"HTTP {status}" + (f" {word}" if _WORD.fullmatch(word) else "")
    if status >= 500 or status in (408, 429):
        wait_s = _retry_after_s(exchange.headers.get("Retry-After", ""), now)
        return Outcome("waiting", error, wait_s)
    return Outcome("failed", error)


def _retry_after_s(header: str, now: float) -> float:
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        is_date = header[:1].isalpha()
        seconds = (
            email.utils.parsedate_to_datetime(header).timestamp() - now
            if is_date
            else float(header)
        )
    return min(max(0.0, seconds), _LONGEST_RETRY_AFTER_S)
