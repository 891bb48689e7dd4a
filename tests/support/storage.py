"""A database and its writer, filled by hand."""

import itertools
import uuid

from stallwatch._core import wire
from stallwatch._core.findings import Finding
from stallwatch_server.store.database import Database
from stallwatch_server.store.ingest.batches import Delivery
from stallwatch_server.store.ingest.packed_batch import pack_batch
from stallwatch_server.store.ingest.registration import register
from stallwatch_server.store.records import findings, runs, telling
from stallwatch_server.store.series import rollups
from stallwatch_server.store.series.catalog import find_series
from stallwatch_server.store.team import tokens
from stallwatch_server.store.writer import Writer
from support.agents import hello


def delivery(process_key, batch, at=0):
    return Delivery(process_key, [pack_batch(batch)], at)


class Store:
    def __init__(self, url):
        self.url = url
        self.database = Database(url)
        self.writer = Writer(self.database)
        self._seqs = itertools.count(1)

    def write(self, function, *arguments):
        with self.database.write() as connection:
            return function(connection, *arguments)

    def read(self, function, *arguments):
        with self.database.read() as connection:
            return function(connection, *arguments)

    def join(self, run_id="run", rank=0, world_size=1, at=0, **identity):
        """The process's key."""
        return self.write(register, hello(run_id, rank, world_size, **identity), at)[0]

    def send(self, process_key, *tables, at=0, **reports):
        seq = next(self._seqs)
        batch = wire.Batch(seq, seq, list(tables), **reports)
        return self.writer.store(delivery(process_key, batch, at)).result()[0]

    def fold(self):
        self.write(rollups.fold)

    def run(self, run_id="run"):
        return self.read(runs.find_run, run_id)

    def series(self, run_id="run", kind="steps"):
        attempt = self.read(runs.attempts_of, self.run(run_id).key)[-1]
        return self.read(find_series, attempt.key, kind)

    def save(self, run_id, event=None, at=0, **fields):
        """Stores a finding, with an alert if ``event`` is given; returns its id."""
        finding = Finding(
            **{
                "id": uuid.uuid4().hex[:12],
                "rule": "made up",
                "kind": "hang",
                "cause": "stuck_rank",
                "severity": "critical",
                "state": "resolved" if event == "resolved" else "open",
                "title": "Rank 1 is stuck",
                "advice": "Look at it.",
                "opened_at": 0,
                "confirmed_at": at,
                **fields,
            }
        )
        run_key = self.run(run_id).key
        finding_key = self.write(findings.save, run_key, None, finding)
        if event is not None:
            self.write(telling.queue, run_key, finding_key, event, at)
        return finding.id

    def token(self, role, *projects):
        return self.write(tokens.create, role, role, projects or None, 0)[1]

    def close(self):
        self.writer.close()
        self.database.close()
