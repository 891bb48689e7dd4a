"""A server in a network of its own, which the tests reach through a Unix socket."""

import asyncio
import contextlib
import sys

import httpx

from support.basics import ROOT, wait_for
from support.server import Server


class ServerInside(Server):
    """``lab`` has a ``folder``, and the methods ``spawn`` and ``inside``."""

    def __init__(self, lab, *flags):
        self._lab = lab
        super().__init__(lab.folder / "server", *flags)

    def start(self):
        door = self.home / "door"
        relay = (sys.executable, "-m", __name__, door, self.port)
        self._lab.spawn("env", f"PYTHONPATH={ROOT / 'tests'}", *relay)
        wait_for(door.exists)
        self.http.close()
        transport = httpx.HTTPTransport(uds=str(door))
        self.http = httpx.Client(base_url=self.url, transport=transport, timeout=30)
        self._command = self._lab.inside(*self._command)
        super().start()


async def _relay(door, port):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def connect(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_unix_server(connect, door)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(*sys.argv[1:]))
