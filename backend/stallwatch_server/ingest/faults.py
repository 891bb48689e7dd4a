"""Answers a job that asks for the findings to give to its `--on-fault` command."""

from __future__ import annotations

import asyncio

import msgspec
from fastapi import WebSocket

from stallwatch._core import wire
from stallwatch_server.ingest.messages import check_hello, send
from stallwatch_server.services import Services
from stallwatch_server.store.database import Database
from stallwatch_server.store.records import faults
from stallwatch_server.store.team.tokens import Token

_AT_ONCE = 4  # the agent asks again until nothing is new


async def answer_faults(
    socket: WebSocket, server: Services, token: Token, query: wire.FaultQuery
) -> None:
    check_hello(query.hello, token)
    await send(socket, await asyncio.to_thread(_faults, server.database, query))


def _faults(database: Database, query: wire.FaultQuery) -> wire.Faults:
    hello = query.hello
    with database.read() as connection:
        asker = faults.find_asker(connection, hello.process_id, hello.identity.project)
        if asker is None:
            return wire.Faults()
        told = []
        unheard = faults.unheard_faults(connection, asker, query.heard, _AT_ONCE)
        for name, finding in unheard.items():
            hosts = sorted({suspect.host for suspect in finding.suspects if suspect.host})
            about = {"run_id": asker.run_id, "guilty_hosts": hosts, "this_host": hello.host}
            told.append(wire.Fault(name, msgspec.json.encode(finding.as_json() | about)))
        return wire.Faults(told, faults.is_end_explained(connection, asker))
