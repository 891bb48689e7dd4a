"""A job of one rank, whose reports go through the real store, rules and dispatcher."""

from stallwatch._core import wire
from stallwatch_server.diagnosis.judge import Judge
from stallwatch_server.diagnosis.thresholds import Thresholds
from stallwatch_server.store.records import runs, telling


class Story:
    def __init__(self, post, run_id):
        self.post, self.store, self.run_id = post, post.store, run_id
        self.judge = Judge(self.store.database, self.store.writer, Thresholds(), 0)
        self.restart()

    def hang(self):
        self.status = wire.Status(self.status.step, quiet_s=100, since_step_s=100, phase_s=100)

    def step(self):
        self.status = wire.Status(self.status.step + 1)

    def mute(self, on=True):
        self.store.write(runs.set_muted, self.store.run(self.run_id).key, on)
        self.store.write(telling.catch_up, self.post.now)

    def unmute(self):
        self.mute(False)

    def kill(self, **ending):
        ending = wire.Ending(**ending or {"signal": "SIGTERM"})
        self.store.send(self.rank, at=self.post.now, ending=ending)
        self.rank = None

    def restart(self):
        self.rank, self.status = self.store.join(self.run_id, at=self.post.now), wire.Status(1)

    def settle(self, pause_s=4):
        self.post.now += pause_s
        if self.rank is not None:
            self.store.send(self.rank, at=self.post.now, status=self.status)
        self.judge.judge_all(self.post.now)
        self.post.wait(0, 0)

    def play(self, *events):
        for event in events:
            getattr(self, event)()
            self.settle()
            if event == "step":
                self.settle()  # an all-clear waits, in case the hang is back at once
