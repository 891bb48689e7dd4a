"""Parcels of rows, and what tells the server which runs and processes have news."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "parcels",
        sa.Column("key", Key, nullable=False),
        sa.Column("attempt_key", Key, nullable=False, index=True),
        sa.Column("stored_at", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["attempt_key"], ["attempts.key"], op.f("fk_parcels_attempt_key"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_parcels")),
        sqlite_autoincrement=True,
    )
    for name in ("stalled_at", "news_at"):
        op.add_column("runs", sa.Column(name, sa.Double(), nullable=False, server_default="0"))
    op.add_column(
        "processes", sa.Column("editions", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.create_index(op.f("ix_processes_attempt_key_node"), "processes", ["attempt_key", "node"])
