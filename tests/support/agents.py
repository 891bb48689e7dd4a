"""An agent's side of the wire, driven by hand."""

import contextlib
import functools
import inspect
import json
import uuid

from websockets.sync import client

from stallwatch._core import wire

connect = client.connect
if "proxy" in inspect.signature(connect).parameters:  # the oldest versions never use one
    connect = functools.partial(connect, proxy=None)


def hello(run_id, rank=0, world_size=1, role="rank", process_id=None, host="node", **identity):
    identity.setdefault("name", run_id)
    who = wire.Identity(run_id, rank=rank, world_size=world_size, **identity)
    return wire.Hello(wire.PROTOCOL, process_id or uuid.uuid4().hex, role, who, host, 100 + rank, 0)


def step_table(rank, steps, **columns):
    columns = columns or {"step_ms": [10.0 * step for step in steps]}
    return wire.Table("steps", str(rank), [float(s) for s in steps], columns, list(steps))


class Agent:
    def __init__(self, connection):
        self.connection = connection

    def ask(self, message):
        self.connection.send(message if isinstance(message, (bytes, str)) else wire.encode(message))
        return wire.decode_from_server(self.connection.recv(30))


@contextlib.contextmanager
def agent(server, greeting=None, **options):
    address = server.url.replace("http", "ws") + wire.INGEST_PATH
    options.setdefault("additional_headers", getattr(server, "credentials", None))
    with connect(address, **options) as connection:
        sender = Agent(connection)
        if greeting is not None:
            sender.welcome = sender.ask(greeting)
        yield sender


def run_detail(server, run_id):
    """What a run's page is sent first."""
    with connect(f"ws://127.0.0.1:{server.port}/api/ui/live/runs/{run_id}") as page:
        return json.loads(page.recv(30))
