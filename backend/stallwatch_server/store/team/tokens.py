"""Access tokens and browsers' sessions. Only digests of the secrets are kept."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from stallwatch_server.store.database import insert_one
from stallwatch_server.store.schema import sessions, tokens
from stallwatch_server.store.team import lockouts

ROLES = ("ingest", "viewer", "admin")
_IN_FORCE = sa.select(tokens).where(tokens.c.revoked_at.is_(None))


@dataclass(frozen=True)
class Token:
    key: int
    name: str
    role: str
    projects: frozenset[str] | None  # None for all
    created_at: float

    def covers(self, project: str | None) -> bool:
        return self.projects is None or project in self.projects

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    @property
    def is_server_admin(self) -> bool:
        """May change what all projects share."""
        return self.is_admin and self.projects is None

    def may_triage(self, owner: str | None) -> bool:
        """Acknowledge and mute. A job can claim any owner, but gives away only its own run."""
        return self.is_admin or self.name == owner


def _token(row: Any) -> Token:
    projects = None if row.projects is None else frozenset(row.projects)
    return Token(row.key, row.name, row.role, projects, row.created_at)


def _digest(secret: str) -> str:
    """The secrets are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(
    connection: sa.Connection, name: str, role: str, projects: Collection[str] | None, now: float
) -> tuple[int, str]:
    """The new token's key and its secret."""
    secret = "sw_" + secrets.token_urlsafe(32)
    bound = None if projects is None else sorted(set(projects))
    insert = tokens.insert().values(
        digest=_digest(secret), name=name, role=role, projects=bound, created_at=now
    )
    return insert_one(connection, insert), secret


def create_first_admin(connection: sa.Connection, now: float) -> str | None:
    """None if there ever was one: a restart must not undo a revocation."""
    if connection.execute(sa.select(tokens).where(tokens.c.role == "admin").limit(1)).first():
        return None
    return create(connection, "first admin", "admin", None, now)[1]


def in_force(connection: sa.Connection) -> list[Token]:
    return [_token(row) for row in connection.execute(_IN_FORCE.order_by(tokens.c.key))]


def revoke(connection: sa.Connection, key: int, now: float) -> int:
    """Returns how many live runs that cuts off."""
    connection.execute(tokens.update().where(tokens.c.key == key).values(revoked_at=now))
    return lockouts.mark(connection, now)


def find(connection: sa.Connection, secret: str) -> Token | None:
    row = connection.execute(_IN_FORCE.where(tokens.c.digest == _digest(secret))).first()
    return None if row is None else _token(row)


def open_session(connection: sa.Connection, token: Token, now: float, length_s: float) -> str:
    connection.execute(sessions.delete().where(sessions.c.expires_at <= now))
    secret = secrets.token_urlsafe(32)
    session = {"digest": _digest(secret), "token_key": token.key, "expires_at": now + length_s}
    connection.execute(sessions.insert().values(session))
    return secret


def find_by_session(connection: sa.Connection, secret: str, now: float) -> Token | None:
    query = _IN_FORCE.join(sessions).where(
        sessions.c.digest == _digest(secret), sessions.c.expires_at > now
    )
    row = connection.execute(query).first()
    return None if row is None else _token(row)


def close_session(connection: sa.Connection, secret: str) -> None:
    connection.execute(sessions.delete().where(sessions.c.digest == _digest(secret)))
