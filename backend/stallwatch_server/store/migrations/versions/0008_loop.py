"""A run's count of faults, each attempt's first step, and the failures of a restart loop."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("runs", sa.Column("faults", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("attempts", sa.Column("first_step_at", sa.Double(), nullable=True))
    op.add_column("findings", sa.Column("loop_id", sa.Text(), nullable=True))
