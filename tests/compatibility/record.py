"""Keeps a real job's conversation, database and spool, for later versions to prove themselves on.

Run it with a new number when a format changes:

    PYTHONPATH=tests python tests/compatibility/record.py 6
"""

import contextlib
import getpass
import itertools
import json
import lzma
import os
import socket
import sqlite3
import sys
import tarfile
import tempfile
import threading
from pathlib import Path
from unittest import mock

import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from stallwatch._core import wire
from stallwatch._core.bundles import Bundler
from stallwatch._settings import Settings
from stallwatch._spool.spool import Spool, spool_folder
from stallwatch_server.store.series import writing
from support.agents import agent, step_table
from support.basics import ROOT, wait_for
from support.driver import install_driver
from support.jobs import Job
from support.recordings import FORMATS, IN_PARCELS, RUN_ID, public_view, say_again
from support.server import Server
from support.storage import Store

JOB = """
import time, stallwatch
from support.training import *

def main(rank):
    model, optimizer = distribute(Model(0.02))
    dist.new_group([0, 1])  # for a layout
    for step in range(80):
        train(model, optimizer)
        stallwatch.log(loss=1 / (1 + step))
    print("trained")
    time.sleep(2.5)  # for a look at the stacks
    if rank == 1:
        raise KeyError("label")
    train(model, optimizer)

fork_ranks(main, 2)
"""


def overhear(scratch):
    conversation, numbers = [], itertools.count()

    def relay(connection):
        number = next(numbers)
        with agent(server) as upstream, contextlib.suppress(ConnectionClosed):
            for payload in connection:
                conversation.append([number, "agent", without_this_machine(payload, scratch)])
                upstream.connection.send(payload)
                conversation.append([number, "server", answer := upstream.connection.recv()])
                connection.send(answer)

    with (
        contextlib.closing(Server(scratch / "first")) as server,
        serve(relay, "127.0.0.1", 0) as ear,
    ):
        threading.Thread(target=ear.serve_forever, daemon=True).start()
        with contextlib.closing(Job(scratch / "job").write(JOB)) as job:
            job.start(
                flags=[f"--name={RUN_ID}", f"--run-id={RUN_ID}", "--stall-after=5"],
                STALLWATCH_SERVER=f"127.0.0.1:{ear.socket.getsockname()[1]}",
                **install_driver(scratch / "nvml", "cc", gpus=2),
            ).wait(1)
            job.until(lambda: not job.processes())
    return conversation


def without_this_machine(payload, scratch):
    paths = {sys.prefix: "/env", sys.base_prefix: "/usr", ROOT: "/src", scratch: "/data"}
    names = {socket.gethostname(): "node", getpass.getuser(): "user"}

    def clean(value):
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        for path, stand_in in paths.items() if isinstance(value, str) else ():
            value = value.replace(str(path), stand_in)
        return names.get(value, value)

    return wire.encode(clean(msgspec.msgpack.decode(payload)))


def keep_database(conversation, scratch, folder):
    with contextlib.closing(Server(scratch / "second")) as server:
        say_again(server, conversation)
        wait_for(lambda: server.run(RUN_ID)["state"] == "failed" and server.alarms(RUN_ID))
        expected = public_view(server)
    with contextlib.closing(Store(f"sqlite:///{server.home}/stallwatch.db")) as store:
        store.fold()
        with mock.patch.object(writing, "CROWD_ATTEMPTS", 1):
            store.send(store.join(IN_PARCELS), step_table(0, [1, 2]), ending=wire.Ending())
        expected["steps_in_parcels"] = [1, 2]
        expected["token"] = store.token("viewer")
    with contextlib.closing(sqlite3.connect(server.home / "stallwatch.db")) as database:
        database.executescript(f"DELETE FROM servers; VACUUM INTO '{scratch}/kept.db'")
    (folder / "database.xz").write_bytes(lzma.compress((scratch / "kept.db").read_bytes()))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def as_bundles(conversation):
    """The agents' side, as a relay would have passed it on."""
    for number, sender, payload in conversation:
        message = wire.decode_from_agent(payload) if sender == "agent" else None
        if isinstance(message, wire.Batch):
            (bundler := Bundler()).add(message)
            message = bundler.bundle()
        if message is not None:
            yield [number, sender, wire.encode(message)]


def keep_spool(conversation, scratch, folder):
    os.environ["STALLWATCH_HOME"], spools = str(scratch / "offline"), {}
    for number, sender, payload in conversation:
        message = wire.decode_from_agent(payload) if sender == "agent" else None
        if isinstance(message, wire.Hello):
            spools[number] = Spool(Settings(), lambda hello=message: hello)
        elif message is not None and message.seq:
            spools[number].append(message.seq, payload, tuple)
    with tarfile.open(folder / "spool.tar.xz", "w:xz") as archive:
        archive.add(
            spool_folder(), "spool", filter=lambda f: f.replace(uname="", gname="", deep=False)
        )


if __name__ == "__main__":
    (kept := FORMATS / sys.argv[1]).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        heard = overhear(Path(temporary))
        (kept / "conversation.xz").write_bytes(lzma.compress(wire.encode(heard)))
        (kept / "bundles.xz").write_bytes(lzma.compress(wire.encode(list(as_bundles(heard)))))
        keep_database(heard, Path(temporary), kept)
        keep_spool(heard, Path(temporary), kept)
