"""The findings that a job's side acts on."""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch._core.findings import Finding
from stallwatch_server.store.records.findings import finding_by_key
from stallwatch_server.store.schema import findings


def last_hang(connection: sa.Connection, attempt_key: int) -> Finding | None:
    own = (findings.c.attempt_key == attempt_key, findings.c.kind == "hang")
    key = connection.scalar(sa.select(sa.func.max(findings.c.key)).where(*own))
    return None if key is None else finding_by_key(connection, key)
