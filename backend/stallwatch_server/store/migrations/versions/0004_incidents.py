"""When an incident began, how it ended and who acknowledged it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("findings", sa.Column("began_at", sa.Double(), nullable=True))
    op.add_column("findings", sa.Column("closed_as", sa.Text(), nullable=True))
    op.add_column("findings", sa.Column("acknowledged_by", sa.Text(), nullable=True))
