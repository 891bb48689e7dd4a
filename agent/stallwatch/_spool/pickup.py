"""The local server fetches what its jobs had to leave on disk, because it was slow as they ended.

It arrives as it would have from the job, so a crash is still alerted. What is older than the
server, or was meant for another one, is left to `stallwatch sync`.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import msgspec
import psutil

from stallwatch._core import wire
from stallwatch._link.connection import CONNECT_LIMIT_S, FAILURES, open_connection, receive
from stallwatch._link.link import WINDOW_BATCHES
from stallwatch._monitor.identity import host_name
from stallwatch._settings import Settings
from stallwatch._spool.recordings import Recording, find_runs
from stallwatch._spool.spool import spool_folder

INTERVAL_S = 1.0
TRY_FOR_S = 300.0  # after a process's last write


class Pickup:
    def __init__(self, url: str) -> None:
        self._url = url
        self._since = psutil.Process().create_time()
        self._writers: dict[Path, int] = {}  # pids by folder, to read a live one's files only once

    def fetch(self) -> None:
        since = max(self._since, time.time() - TRY_FOR_S)
        recent = [f for f in spool_folder().glob("*/*/") if _changed_at(f) > since]
        self._writers = {f: pid for f, pid in self._writers.items() if f in recent}
        left = [f for f in recent if f not in self._writers or not _is_alive(self._writers[f])]
        for run in find_runs(left, lambda path, reason: None).values():
            # A launcher's ending must follow those of its ranks.
            for recording in sorted(run, key=lambda one: one.hello.role == "launcher"):
                self._take(recording)

    def _take(self, recording: Recording) -> None:
        hello, folders = recording.hello, {path.parent for path in recording.files}
        self._writers.update(dict.fromkeys(folders, hello.pid))
        is_ours = recording.server == self._url and hello.host == host_name()
        if not is_ours or recording.damaged or _is_alive(hello.pid):
            return
        with contextlib.suppress(*FAILURES):
            _deliver(self._url, recording)
            for path, size in recording.files.items():
                if path.stat().st_size == size:  # else its witness has added to it
                    path.unlink()
            for folder in folders:
                folder.rmdir()
                folder.parent.rmdir()


def _changed_at(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return max((path.stat().st_mtime for path in folder.iterdir()), default=0.0)
    return 0.0


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _deliver(url: str, recording: Recording) -> None:
    with open_connection(url, Settings()) as connection:
        age_s = max(time.time() - recording.started_at, recording.last_s)
        connection.send(wire.encode(msgspec.structs.replace(recording.hello, at_s=age_s)))
        acked_seq = receive(connection, wire.Welcome, CONNECT_LIMIT_S).acked_seq
        sent_seq = acked_seq

        def await_ack(seq: int) -> int:
            while (acked := receive(connection, wire.Ack, CONNECT_LIMIT_S).seq) < seq:
                pass
            return acked

        for stream in recording.streams():
            for batch in stream:
                if not batch.seq:  # only a lone one's acknowledgement can be told from others'
                    connection.send(wire.encode(batch))
                    await_ack(0)
                elif batch.seq > sent_seq:
                    connection.send(wire.encode(batch))
                    sent_seq = batch.seq
                    if sent_seq - acked_seq >= WINDOW_BATCHES:
                        acked_seq = await_ack(sent_seq)
            if sent_seq > acked_seq:
                acked_seq = await_ack(sent_seq)
