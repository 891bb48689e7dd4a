import asyncio
import contextlib
import functools
import itertools
import os

import hypothesis
import pytest

from stallwatch import _guard
from stallwatch_server.store import writer
from support.basics import system_program
from support.driver import install_driver
from support.jobs import Job
from support.server import Server
from support.slack import SlackReceiver
from support.storage import Store

# The same examples on every run, and no limit on time: a test must not fail by chance.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="run tests/gpu on real GPUs")


def pytest_collection_modifyitems(items):
    """Also slow: a test that starts a job, a browser, a server of its own or PostgreSQL."""
    for item in items:
        costly = {"new_job", "new_server", "browser", "postgres"}.intersection(item.fixturenames)
        if costly or "postgresql" in item.name or item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _suppressed_errors_fail_the_test():
    yield
    failures = dict(_guard.failures)
    _guard.failures.clear()
    assert not failures


@pytest.fixture(autouse=True)
def _without_playwrights_event_loop(request):
    """It counts as running until the session ends, and alerts start a loop of their own."""
    loop = asyncio._get_running_loop()
    if "browser" not in request.fixturenames:
        asyncio._set_running_loop(None)
    yield
    if loop is not None:
        asyncio._set_running_loop(loop)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by the tests that need no setting of their own."""
    with contextlib.closing(Server(tmp_path_factory.mktemp("server"))) as running:
        yield running


@pytest.fixture
def new_server(tmp_path, cleanup):
    numbers = itertools.count()
    return lambda *flags, **variables: cleanup(
        Server(tmp_path / f"server-{next(numbers)}", *flags, **variables)
    )


@pytest.fixture
def new_job(tmp_path, cleanup):
    numbers = itertools.count()
    return lambda server=None: cleanup(Job(tmp_path / f"job-{next(numbers)}", server))


@pytest.fixture
def job(new_job, server):
    return new_job(server)


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    """For property tests, whose examples each make a run of their own in it."""
    url = f"sqlite:///{tmp_path_factory.mktemp('store')}/test.db"
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Store(url)) as store:
        patch.setattr(writer, "COMMIT_INTERVAL_S", 0)
        yield store


@pytest.fixture
def slack(cleanup):
    return cleanup(SlackReceiver())


@pytest.fixture
def driver(tmp_path):
    """``driver(gpus=2)`` gives the variables for a job that sees the stand-in driver."""
    return functools.partial(install_driver, tmp_path / "nvml", system_program("cc", package="gcc"))


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright  # a GPU machine need not have it

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = system_program(*names, package="chromium")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture
def page(browser):
    errors = []
    tab = browser.new_page()
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield tab
    tab.close()
    assert not errors
