"""`stallwatch run` on a real terminal, and under a scheduler's signals."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from support.basics import clean_environment, wait_for

CTRL_C = b"\x03"


class Terminal:
    def __init__(self, job, server):
        self._ours, theirs = os.openpty()
        os.set_blocking(self._ours, False)
        self._shown = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "stallwatch", "run", "--", "python", job.script],
            env=clean_environment(
                job.folder, STALLWATCH_SERVER=server.url, STALLWATCH_NAME=job.name
            ),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    @property
    def shown(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 65536):
                self._shown += data
        return self._shown.decode()

    def until(self, text):
        wait_for(lambda: text in self.shown, explain=lambda: self.shown)

    def type(self, keys):
        os.write(self._ours, keys)

    def close(self):
        os.close(self._ours)
        self.process.wait(30)


def test_progress_bars_pdb_and_ctrl_c_behave_as_before(job, server, cleanup):
    job.write("""
        import signal, sys, time, stallwatch, tqdm

        # disable=None draws only on a terminal
        for _ in tqdm.trange(3, disable=None, ncols=60, nrows=9, mininterval=0):
            stallwatch.step()
        answer = 41
        breakpoint()
        interrupts = []
        signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
        print("press it")
        while not interrupts:
            time.sleep(0.01)
        input("and enter")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(f"{len(interrupts)} interrupt; press again")
        while True:
            time.sleep(0.01)
    """)
    terminal = cleanup(Terminal(job, server))
    for prompt, keys in [
        ("(Pdb)", b"p f'is {answer + 1}'\n"),
        ("is 42", b"continue\n"),
        ("press it", CTRL_C),
        ("and enter", b"\n"),
        ("1 interrupt; press again", CTRL_C),
    ]:
        terminal.until(prompt)
        terminal.type(keys)
    terminal.until("KeyboardInterrupt")
    assert terminal.process.wait(60) == -signal.SIGINT
    assert "\r 67%" in terminal.shown
    wait_for(lambda: server.run(job.name).get("state") == "stopped")


def test_a_schedulers_signals_reach_the_jobs_handlers(job):
    names = ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGTERM"]
    job.write(f"""
        import signal, sys, time, stallwatch

        stallwatch.step()
        print([signal.getsignal(getattr(signal, name)) == signal.SIG_DFL for name in {names}])

        def handle(number, frame):
            print(signal.Signals(number).name, flush=True)
            if number == signal.SIGTERM:
                sys.exit(7)

        for name in {names}:
            signal.signal(getattr(signal, name), handle)
        print("up", flush=True)
        while True:
            time.sleep(0.01)
    """).start()
    for before, name in zip(["up", *names], names, strict=False):
        job.until(lambda before=before: before in job.stdout and "watch this run" in job.stderr)
        job.process.send_signal(getattr(signal, name))
    assert job.wait(7).stdout.splitlines() == [str([True] * 4), "up", *names]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_without_a_handler_ends_the_command_as_it_would_the_job(job, number):
    job.write("import stallwatch, time; stallwatch.step(); print('up', flush=True); time.sleep(99)")
    job.start().until(lambda: job.stdout and "watch this run" in job.stderr)
    job.process.send_signal(number)
    job.wait(-number).until(lambda: not job.processes())


COUNTS = """
    import os, signal, time, stallwatch
    stallwatch.step()
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"saved\\n"))
    signal.signal(signal.SIGUSR2, lambda *_: exit())
    print("up", flush=True)
    while True:
        time.sleep(0.01)
"""


@pytest.mark.parametrize("wrapper", [(), ("setsid",)], ids=["plain", "in a group of its own"])
def test_a_signal_to_the_process_group_reaches_the_job_once(job, wrapper):
    job.write(COUNTS).start(*wrapper, "python")
    job.until(lambda: job.stdout and "watch this run" in job.stderr)
    for times in range(1, 6):
        os.killpg(job.process.pid, signal.SIGUSR1)
        job.until(lambda times=times: job.stdout.count("saved") >= times)
    job.process.send_signal(signal.SIGUSR2)  # it is passed on after any of those
    assert job.wait().stdout.count("saved") == 5


def test_a_signal_to_every_process_reaches_the_job_once_and_spares_the_witness(job):
    job.write(COUNTS).start()
    job.until(lambda: job.stdout and job.server.run(job.name).get("steps"))
    [witness] = [each for each in job.processes() if "process.py" in " ".join(each.cmdline())]
    for process in {*job.processes(), *psutil.Process(job.process.pid).children()}:
        process.send_signal(signal.SIGUSR1)
    job.until(lambda: "saved" in job.stdout)
    assert witness.status() != psutil.STATUS_ZOMBIE
    job.process.send_signal(signal.SIGUSR2)
    assert job.wait().stdout.count("saved") == 1
