"""Talking to a running server, for the subcommands that are about runs."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import httpx

from stallwatch._cli.support import CommandError, JobSettings, flag_type, local_server
from stallwatch._core import wire
from stallwatch._core.addresses import parse_server
from stallwatch._link.connection import FAILURES, open_connection
from stallwatch_server.http_clients import explain_failure, explain_proxys_answer, http_way_to

Json = dict[str, Any]

_LIMIT_S = 30
_RUN_PAGE = re.compile(r"(https?://.+)/runs/([^/?#]+)")


def add_server_argument(parser: argparse.ArgumentParser) -> None:
    text = "the server to ask (default: the local one)"
    parser.add_argument("--server", metavar="URL", type=flag_type(parse_server), help=text)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="its id, its name, or the address of its page")
    add_server_argument(parser)


class Client:
    def __init__(self, server: str | None) -> None:
        settings = JobSettings.read({"server": server})
        url = settings.server or local_server.find_or_start()
        if url is None:
            raise CommandError("name a server with --server")
        self.url, self.public_url = url, local_server.public_url(url)
        self.is_named = server is not None
        try:
            trust, headers = settings.tls_context(), settings.auth_headers()
            self._way = http_way_to(url)
        except OSError as error:
            raise CommandError(str(error)) from None
        self._settings = settings
        self._http = httpx.Client(
            headers=headers, verify=trust, proxy=self._way.proxy, trust_env=False, timeout=_LIMIT_S
        )

    def first_push(self, path: str) -> dict[str, Any]:
        """What a dashboard page would be sent on opening; empty if the server will not say."""
        try:
            with open_connection(self.url, self._settings, path, max_size=None) as connection:
                return dict(json.loads(connection.recv(_LIMIT_S)))
        except (*FAILURES, ValueError):
            return {}

    def get(self, path: str, **params: str | int) -> Any:
        """The JSON reply, or None for a 404."""
        with self._explaining_failure():
            reply = self._send("GET", path, params=params)
            return None if reply.status_code == 404 else reply.raise_for_status().json()

    def download(self, path: str) -> bytes:
        with self._explaining_failure():
            return self._send("GET", path).raise_for_status().content

    def post(self, path: str, body: Json) -> Any:
        with self._explaining_failure():
            reply = self._send("POST", path, json=body)
            if reply.status_code == httpx.codes.CONFLICT:
                raise CommandError(str(reply.json().get("detail")))
            return reply.raise_for_status().json()

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        reply = self._http.request(method, self.url + path, **options)
        if obstacle := explain_proxys_answer(reply, self._way):
            raise CommandError(f"cannot read from {self.url}: {obstacle}")
        if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            whose = "a viewer's" if method == "GET" else "an admin's"
            raise CommandError(f"{self.url} needs {whose} token in STALLWATCH_TOKEN")
        return reply

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            obstacle = explain_failure(error, self._way)
            raise CommandError(f"cannot read from {self.url}: {obstacle}") from None
        except (httpx.HTTPError, ValueError) as error:
            raise CommandError(
                f"cannot read from {self.url}: {(str(error) or repr(error)).splitlines()[0]}"
            ) from None


def find_run(arguments: argparse.Namespace) -> tuple[Client, Json]:
    client, [run] = find_runs(arguments.server, [arguments.run])
    return client, run


def find_runs(server: str | None, wanted: list[str]) -> tuple[Client, list[Json]]:
    """Each is an id, a name or a page's address. A name given twice means its two newest runs."""
    pages = [_RUN_PAGE.match(one) for one in wanted]
    named = sorted({page[1] for page in pages if page})
    if len(named) > 1 and server is None:
        raise CommandError(f"the runs must be on one server, not on {' and '.join(named)}")
    client = Client(server or next(iter(named), None))
    words = [page[2] if page else one for page, one in zip(pages, wanted, strict=True)]
    matches = {word: _find(client, word) for word in dict.fromkeys(words)}
    for word, runs in matches.items():
        if len(runs) > (count := words.count(word)):
            taken = "this is the newest" if count == 1 else "these are the newest"
            print(f"stallwatch: {len(runs)} runs have that name; {taken}", file=sys.stderr)
    newer = [words[at + 1 :].count(word) for at, word in enumerate(words)]
    return client, [matches[w][: skip + 1][-1] for w, skip in zip(words, newer, strict=True)]


def _find(client: Client, wanted: str) -> list[Json]:
    """Newest first."""
    named: list[Json] = []
    params: dict[str, str | int] = {"limit": 1000}
    while page := client.get("/api/v1/runs", **params):
        for run in page["runs"]:
            if run["id"] == wanted:
                return [dict(run)]
            named += [run] if run["name"] == wanted else []
        if not page["next_cursor"]:
            break
        params["cursor"] = page["next_cursor"]
    if named:
        return named
    # The id that one node printed lives on as an alias of the job's.
    if re.match(wire.ID_PATTERN, wanted) and (
        aliased := client.first_push(f"/api/ui/live/runs/{wanted}").get("run")
    ):
        return [dict(aliased)]
    raise CommandError(f"{client.url} has no run {wanted!r}; `stallwatch status` lists them")
