"""A server with sign-in, and its people."""

import contextlib
import re
import subprocess

from stallwatch_server.store.team import tokens
from support.basics import BIN, clean_environment
from support.server import Server
from support.storage import Store


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class TeamServer(Server):
    """Its own requests, and those of played ranks, carry the first admin's token."""

    def __init__(self, home, *flags, **variables):
        super().__init__(home, "--auth", *flags, **variables)
        [self.admin] = re.findall(r"sw_\S+", self.log)
        self.credentials = bearer(self.admin)
        self.http.headers.update(self.credentials)

    def command(self, *words, **variables):
        """The output of `stallwatch ...` on the server's machine."""
        done = subprocess.run(
            [BIN / "stallwatch", *map(str, words)],
            env=clean_environment(self.home, **{"STALLWATCH_TOKEN": self.admin, **variables}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def token(self, role, name, *projects):
        with contextlib.closing(Store(f"sqlite:///{self.home}/stallwatch.db")) as store:
            return store.write(tokens.create, name, role, projects or None, 0)[1]


def sign_in(tab, token):
    """On the form that the tab shows."""
    tab.get_by_label("Token").fill(token)
    with tab.expect_navigation():
        tab.get_by_role("button", name="Sign in").click()


@contextlib.contextmanager
def visit(browser, url, token):
    """A browser of its own that has followed a link and signed in."""
    errors = []
    with browser.new_context(
        ignore_https_errors=True, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.goto(url)
        sign_in(tab, token)
        yield tab
    assert not errors
