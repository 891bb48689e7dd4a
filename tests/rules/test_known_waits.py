"""Advice that reads the stack, tried on the libraries themselves wherever they are installed."""

import ast
import contextlib
import http.client
import importlib.util
import os
import re
import socket
import subprocess
import sysconfig
import threading
import urllib.request
from pathlib import Path

import filelock
import pytest

from stallwatch._core.known_waits import WAITS, known_wait, shared_wait
from stallwatch._core.wire import Frame, Thread
from stallwatch._mounts import network_mount
from stallwatch._probes.timeline import timeline
from stallwatch._watchdog.stacks import capture_threads
from support.basics import wait_for

SCRIPT = Frame("/job/train.py", 1, "main")
NOT_INSTALLED = ("wandb", "mlflow", "matplotlib", "torchvision", "botocore")


def stack(*places, source=None, **facts):
    frames = [SCRIPT]
    for place in places:
        file, function = place.split(":")
        origin = "user" if file.startswith("job") else "library"
        frames.append(Frame(f"/{file}", 1, function, origin))
    frames[-1] = Frame(frames[-1].file, 1, frames[-1].function, frames[-1].origin, source)
    return [Thread("main", frames, "training", **facts)]


HUB, SOCKET = "huggingface_hub/file_download.py:hf_hub_download", "http/client.py:getresponse"
SAVE = "torch/serialization.py:save"
CASES = [
    (stack("torch/utils/file_baton.py:wait"), "stale_lock"),
    (stack(source="name = input('Name? ')"), "terminal"),
    (stack(source="x = self.input(batch)"), None),
    (stack(source="x = prepare_input(batch)"), None),
    (stack("wandb/sdk/wandb_init.py:init", "wandb/sdk/wandb_login.py:_login"), "wandb_login"),
    (stack("wandb/sdk/wandb_init.py:init"), "wandb"),
    (stack(HUB, SOCKET), "hub_download"),
    (stack(HUB, "filelock/_api.py:acquire"), "file_lock"),
    (stack(SOCKET), "request"),
    (stack(SAVE, network_mount="nfs4", path="/data/last.pt"), "network_checkpoint"),
    (stack(SAVE, path="/tmp/last.pt"), None),
    (stack("torch/hub.py:download_url_to_file", "job/hooks.py:progress"), None),
]


@pytest.mark.parametrize(("threads", "name"), CASES)
def test_the_most_telling_wait_is_chosen(threads, name):
    known = known_wait(threads)
    assert (known and known.wait.name) == name
    assert not known or "{" not in known.advice


def test_ranks_in_different_waits_share_none():
    assert shared_wait([stack(HUB), stack(HUB, SOCKET)]).wait.name == "hub_download"
    assert shared_wait([stack(HUB), stack(SOCKET)]) is None
    assert shared_wait([stack(HUB), stack()]) is None


@pytest.mark.parametrize(
    "pattern",
    [each for wait in WAITS for each in wait.frames if not each.startswith(NOT_INSTALLED)],
)
def test_the_libraries_have_these_functions(pattern):
    package = re.match(r"\w+", pattern)[0].removesuffix("2")
    origin = Path(importlib.util.find_spec(package).origin or sysconfig.get_path("stdlib"))
    root = origin.parents[origin.name == "__init__.py"]
    path, _, function = pattern.partition(":")
    files = [root / path] if (root / path).exists() else origin.parent.rglob("*.py")
    names = [
        node.name
        for file in files
        if re.fullmatch(path, str(file.relative_to(root)))
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef)
    ]
    assert any(re.fullmatch(function, name) for name in names)


@pytest.fixture
def seen_in(monkeypatch):
    """The known wait of a real thread, as the agent sees it."""

    def see(call):
        def until_released():
            with contextlib.suppress(OSError):
                call()

        thread = threading.Thread(target=until_released, daemon=True)
        thread.start()
        monkeypatch.setattr(timeline, "thread", thread.ident)
        return wait_for(lambda: known_wait(capture_threads()))

    return see


def test_a_held_lock_is_named(seen_in, tmp_path):
    with filelock.FileLock(tmp_path / "cache.lock"):
        seen_in(filelock.FileLock(tmp_path / "cache.lock").acquire)
        wait_for(lambda: f"`{tmp_path}/cache.lock`" in known_wait(capture_threads()).advice)


def test_a_server_that_never_answers_and_a_child_that_never_ends(seen_in, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        url, connection = f"http://127.0.0.1:{port}", http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/")
        assert seen_in(connection.getresponse).wait.name == "request"
        assert seen_in(lambda: urllib.request.urlretrieve(url, os.devnull)).wait.name == "download"
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert seen_in(child.wait).wait.name == "child_process"


MOUNTS = r"""
/dev/sda1 / ext4 rw 0 0
filer:/home /home nfs4 rw 0 0
tmpfs /home/scratch tmpfs rw 0 0
10.0.0.1@o2ib:/fs /team\040data lustre rw 0 0
""".strip()


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/home/a/last.pt", "nfs4"),
        ("/home/scratch/last.pt", None),
        ("/homework/last.pt", None),
        ("/team data/last.pt", "lustre"),
    ],
)
def test_the_innermost_mount_decides(path, kind):
    assert network_mount(path, MOUNTS) == kind
