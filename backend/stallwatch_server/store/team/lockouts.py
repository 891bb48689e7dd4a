"""Live runs that a revocation has cut off, so that their silence is not blamed on their hosts."""

from __future__ import annotations

import sqlalchemy as sa

from stallwatch._core.wire import TOKEN_REVOKED
from stallwatch_server.run_states import ENDED
from stallwatch_server.store.database import RefusedError
from stallwatch_server.store.schema import processes, runs, tokens

_LAST_MOMENTS_S = 5.0  # a process that was heard within these was still reporting

_PROCESS = sa.bindparam("process", type_=sa.BigInteger)
_TOKEN = sa.bindparam("token", type_=sa.BigInteger)
_REVOKED_AT = sa.select(tokens.c.revoked_at).where(tokens.c.key == _TOKEN)
_SET_TOKEN = processes.update().where(processes.c.key == _PROCESS).values(token_key=_TOKEN)
_ITS_RUN = sa.select(processes.c.run_key).where(processes.c.key == _PROCESS).scalar_subquery()
_LET_IN = (
    runs.update()
    .where(runs.c.key == _ITS_RUN, runs.c.token_revoked_at.is_not(None))
    .values(token_revoked_at=None)
)


def admit(connection: sa.Connection, process_key: int, token_key: int) -> None:
    """For each live hello. The token may have been revoked since its connection opened."""
    if connection.scalar(_REVOKED_AT, {"token": token_key}) is not None:
        raise RefusedError(TOKEN_REVOKED)
    connection.execute(_SET_TOKEN, {"process": process_key, "token": token_key})
    connection.execute(_LET_IN, {"process": process_key})


def mark(connection: sa.Connection, now: float) -> int:
    """After a revocation: marks the live runs that have no token left, and counts them.

    A run that was known to be out of contact already has another reason for its silence.
    """
    reporting = sa.exists().where(
        processes.c.run_key == runs.c.key,
        processes.c.heard_at >= runs.c.heard_at - _LAST_MOMENTS_S,
        processes.c.token_key == tokens.c.key,
    )
    cut_off = runs.update().where(
        runs.c.watched,
        runs.c.state.not_in(ENDED),
        ~runs.c.silence_reported,
        runs.c.token_revoked_at.is_(None),
        reporting.where(tokens.c.revoked_at.is_not(None)),
        ~reporting.where(tokens.c.revoked_at.is_(None)),
    )
    return connection.execute(cut_off.values(token_revoked_at=now)).rowcount
