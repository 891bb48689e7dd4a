"""Alerts about the server itself, alerts that are tried again, and Slack's threads."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    with op.batch_alter_table("alerts", table_kwargs={"sqlite_autoincrement": True}) as alerts:
        alerts.alter_column("run_key", existing_type=Key, nullable=True)
        for name in ("server", "detail", "thread", "shown"):
            alerts.add_column(sa.Column(name, sa.Text(), nullable=True))
        for name in ("requeued_at", "shown_at"):
            alerts.add_column(sa.Column(name, sa.Double(), nullable=True))
    op.create_index(op.f("ix_alerts_thread"), "alerts", ["thread"])
    op.add_column("destinations", sa.Column("claimed_until", sa.Double(), nullable=True))
    op.add_column("destinations", sa.Column("error", sa.Text(), nullable=True))
