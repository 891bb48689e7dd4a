"""Which token each process reports with, and when a run lost its token."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("processes", sa.Column("token_key", sa.BigInteger(), nullable=True))
    op.add_column("runs", sa.Column("token_revoked_at", sa.Double(), nullable=True))
