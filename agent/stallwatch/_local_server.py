"""Finding, starting and stopping the local server: one for each home folder and host."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import json
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from stallwatch._core.addresses import PREFIX, is_loopback
from stallwatch._data_folder import LocalServerError, data_folder, unwritable
from stallwatch._guard import note
from stallwatch._settings import home

START_LIMIT_S = 60
READY_LIMIT_S = 10
STOP_LIMIT_S = 20
_NOT_INHERITED = ("HOST", "PORT", "DB", "PUBLIC_URL", "AUTH", "TLS_CERT", "TLS_KEY")
# The server is nobody's child, since `--on-hang` and launchers end all of a job's descendants.
_ORPHAN = "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class Address:
    url: str
    pid: int


def _file(suffix: str) -> Path:
    return data_folder() / f"server-{socket.gethostname()}.{suffix}"


@contextlib.contextmanager
def _locked(suffix: str, flags: int) -> Iterator[None]:
    try:
        descriptor = os.open(_file(suffix), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise unwritable(data_folder(), error) from None
    try:
        fcntl.flock(descriptor, flags)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def serving(url: str, public_url: str) -> Iterator[None]:
    """Be the local server, reachable at ``url``, for the length of the block."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked("lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            other = running()
            raise LocalServerError(
                f"a server{f' at {other.url}' if other else ''} already uses {data_folder()}; "
                "end it with `stallwatch serve --stop`"
            ) from None
        # The address counts only while its file is locked, so a killed server leaves no stale one.
        stack.enter_context(_locked("json", fcntl.LOCK_EX))
        _file("link").touch(0o600)
        _file("link").write_text(public_url)  # apart, as older agents allow no other field
        _file("json").write_text(json.dumps(asdict(Address(url, os.getpid()))))
        stack.callback(_file("json").write_text, "")
        stack.callback(_file("link").unlink, missing_ok=True)
        yield


def running() -> Address | None:
    try:
        with _locked("json", fcntl.LOCK_SH | fcntl.LOCK_NB):
            return None
    except BlockingIOError:
        try:
            return Address(**json.loads(_file("json").read_text()))
        except ValueError:
            return None


def public_url(url: str) -> str:
    """For a link that is printed. The local server may be open to others, under another address."""
    with contextlib.suppress(OSError, LocalServerError):
        is_local = is_loopback(urlsplit(url).hostname or "") and home().is_dir()
        if is_local and _file("link").exists() and (local := running()) and local.url == url:
            return _file("link").read_text() or url
    return url


def find_or_start() -> str | None:
    """The local server's URL; None, with a note, where none can be had."""
    try:
        with _locked("starting", fcntl.LOCK_EX):
            address = running()
            if address is None and importlib.util.find_spec("stallwatch_server") is not None:
                address = _start()
        if address is not None:
            _await_start(address)
            return address.url
        note(f"no server is named ({PREFIX}SERVER) or installed; stalls are printed here only")
    except (OSError, LocalServerError) as error:
        note(f"no local server, so stalls are printed here only: {error}")
    return None


def _await_start(address: Address) -> None:
    """It listens before it has opened its database, and a brief job would be over by then."""
    with contextlib.suppress(OSError, psutil.Error):
        left_s = psutil.Process(address.pid).create_time() + START_LIMIT_S - time.time()
        if left_s > 0:
            url = urlsplit(address.url)
            with socket.create_connection((url.hostname, url.port or 80), READY_LIMIT_S) as probe:
                probe.sendall(f"GET /healthz HTTP/1.0\r\nHost: {url.netloc}\r\n\r\n".encode())
                probe.recv(1)


def _start() -> Address:
    job_only = {PREFIX + name for name in _NOT_INHERITED}
    environment = {name: value for name, value in os.environ.items() if name not in job_only}
    environment |= {PREFIX + "HOME": str(home()), PREFIX + "DISABLED": "1"}
    _file("log").touch(0o600)
    serve = [sys.executable, "-m", "stallwatch", "serve", "--background"]
    ours, its = socket.socketpair()  # ours hangs up when the server dies
    with ours:
        with its, _file("log").open("w") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _ORPHAN, *serve],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[its.fileno()],
                cwd="/",
                env=environment,
                start_new_session=True,
                check=False,
            )
        death = select.poll()
        death.register(ours, select.POLLIN)
        deadline = time.monotonic() + START_LIMIT_S
        while (address := running()) is None:
            if death.poll(50) or time.monotonic() > deadline:
                raise LocalServerError(f"it did not start; see {_file('log')}")
    note(f"started a local server at {address.url}; `stallwatch serve --stop` ends it")
    if data_folder() != home():
        note(f"its runs are kept in {data_folder()}, since {home()} is on a network disk")
    return address


def stop() -> Address | None:
    if (address := running()) is None:
        return None
    psutil.Process(address.pid).terminate()
    deadline = time.monotonic() + STOP_LIMIT_S
    while running() == address:
        if time.monotonic() > deadline:
            raise LocalServerError(f"the server (pid {address.pid}) is still running")
        time.sleep(0.05)
    return address
