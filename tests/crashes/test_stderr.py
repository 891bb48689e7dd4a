import contextlib
import fcntl
import json
import os
import signal
import struct
import subprocess
import sys
import termios

import pytest

from support.basics import wait_for

LAUNCHER = """
import json, os, sys
from stallwatch._cli.job import Job
ending = Job([sys.executable, "-c", sys.argv[1]], os.environ).wait(90)
print(json.dumps(ending.stderr_tail))
"""


def launch(source, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, "-c", LAUNCHER, source], **options)


def test_every_byte_passes_in_order_and_the_end_is_kept():
    last = "KeyError: 'label'\n"
    source = (
        "import os, sys\n"
        "sys.stderr.buffer.write(b''.join(b'%d \\xff\\0\\n' % n for n in range(200_000)))\n"
        f"sys.stderr.write({last!r}); sys.stderr.flush(); os._exit(1)"
    )
    out, err = launch(source).communicate()
    assert err == b"".join(b"%d \xff\0\n" % n for n in range(200_000)) + last.encode()
    assert json.loads(out).endswith("199999 \ufffd\nKeyError: 'label'\n")


def test_a_file_is_written_directly_and_its_earlier_content_is_not_ours(tmp_path):
    log = tmp_path / "log"
    log.write_text("yesterday\n")
    with log.open("a") as file:
        source = f"import os; exit(str(os.path.samestat(os.fstat(2), os.stat({str(log)!r}))))"
        out, _ = launch(source, stderr=file).communicate()
    assert (json.loads(out), log.read_text()) == ("True\n", "yesterday\nTrue\n")


@pytest.mark.parametrize("launcher_is_killed", [False, True])
def test_whoever_outlives_the_launcher_neither_holds_it_nor_loses_output(launcher_is_killed):
    ending = "os.kill(os.getppid(), 9)" if launcher_is_killed else "os.fork() and os._exit(1)"
    source = f"import os; {ending}; os.close(1); os.read(0, 1); os.write(2, b'late')"
    with launch(source, stdin=subprocess.PIPE) as launcher:
        launcher.wait(60)
        assert launcher.communicate(b"x", 60)[1] == b"late"


def test_a_terminal_stays_one_and_follows_its_size():
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    seen = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(ours, 1000))
        return text in seen

    def resize(columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))

    resize(111)
    source = (
        "import os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])\n"
        "print(os.get_terminal_size(2).columns, os.isatty(1), file=sys.stderr)\n"
        "signal.sigtimedwait([signal.SIGWINCH], 60)\n"
        "exit(str(os.get_terminal_size(2).columns))"
    )
    with launch(source, stderr=theirs) as launcher:
        wait_for(lambda: shows(b"\n"))
        resize(77)
        launcher.send_signal(signal.SIGWINCH)
        assert json.loads(launcher.communicate()[0]) == "111 False\n77\n"
    wait_for(lambda: shows(b"77\r\n"))
    assert seen == b"111 False\r\n77\r\n"
    os.close(ours)
    os.close(theirs)
