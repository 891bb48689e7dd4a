"""When an incident began, how it ended and who acknowledged it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _add_closings()


def _add_closings() -> None:
    for name in ("began_at", "clear_since", "closed_at"):
        op.add_column("findings", sa.Column(name, sa.Double(), nullable=True))
    for name in ("closed_as", "acknowledged_by"):
        op.add_column("findings", sa.Column(name, sa.Text(), nullable=True))
    # A hang or a crash used to be resolved by the end of its ranks, or by the next attempt.
    op.execute("""
        UPDATE findings SET closed_as = 'ended', closed_at = confirmed_at
        WHERE state = 'resolved' AND (
            CAST(evidence AS TEXT) LIKE '%"ended_with_attempt"%'
            OR kind IN ('hang', 'crash') AND resolved_at >= (
                SELECT max(heard_at) - 5 FROM processes
                WHERE processes.attempt_key = findings.attempt_key
            )
        )
    """)
    op.execute("""
        UPDATE findings SET closed_as = 'retried', closed_at = resolved_at
        WHERE kind = 'crash' AND closed_as = 'ended'
    """)
