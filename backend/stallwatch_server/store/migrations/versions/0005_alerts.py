"""Alerts about the server itself."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    with op.batch_alter_table("alerts", table_kwargs={"sqlite_autoincrement": True}) as alerts:
        alerts.alter_column("run_key", existing_type=Key, nullable=True)
        alerts.add_column(sa.Column("server", sa.Text(), nullable=True))
        alerts.add_column(sa.Column("detail", sa.Text(), nullable=True))
