"""How incidents end, Slack's threads, revoked tokens, restarts, and each GPU's own history."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _link(table: str, column: str, parent: str, ondelete: str) -> sa.ForeignKeyConstraint:
    name = op.f(f"fk_{table}_{column}")
    return sa.ForeignKeyConstraint([column], [f"{parent}.key"], name, ondelete=ondelete)


def upgrade() -> None:
    _add_closings()
    _add_threads()
    _add_lockouts()
    _add_restarts()
    _add_gpus()


def _add_closings() -> None:
    for name in ("began_at", "clear_since", "closed_at"):
        op.add_column("findings", sa.Column(name, sa.Double(), nullable=True))
    for name in ("closed_as", "acknowledged_by"):
        op.add_column("findings", sa.Column(name, sa.Text(), nullable=True))
    # A hang or a crash used to be resolved by the next attempt, and was last seen with its ranks.
    # A hang had the mark in its evidence only if its job finished after all.
    op.execute("""
        UPDATE findings SET closed_at = confirmed_at,
            closed_as = CASE WHEN kind = 'hang' THEN 'finished' ELSE 'ended' END
        WHERE state = 'resolved' AND kind != 'pause'
            AND CAST(evidence AS TEXT) LIKE '%"ended_with_attempt"%'
    """)
    op.execute("""
        UPDATE findings SET
            closed_as = CASE WHEN kind = 'hang' THEN 'ended' ELSE 'retried' END,
            closed_at = CASE WHEN kind = 'hang' THEN confirmed_at ELSE resolved_at END
        WHERE state = 'resolved' AND kind IN ('hang', 'crash') AND closed_as IS NULL
            AND resolved_at >= (
                SELECT max(heard_at) - 5 FROM processes
                WHERE processes.attempt_key = findings.attempt_key
            )
            AND EXISTS (
                SELECT 1 FROM runs JOIN attempts ON attempts.run_key = runs.key
                WHERE runs.key = findings.run_key AND (
                    attempts.key > findings.attempt_key
                    OR kind = 'hang' AND runs.state IN ('failed', 'stopped')
                )
            )
    """)


def _add_threads() -> None:
    with op.batch_alter_table("alerts", table_kwargs={"sqlite_autoincrement": True}) as alerts:
        alerts.alter_column("run_key", existing_type=Key, nullable=True)
        for name in ("server", "detail", "thread", "shown"):
            alerts.add_column(sa.Column(name, sa.Text(), nullable=True))
        for name in ("requeued_at", "shown_at"):
            alerts.add_column(sa.Column(name, sa.Double(), nullable=True))
    op.create_index(op.f("ix_alerts_thread"), "alerts", ["thread"])
    op.add_column("destinations", sa.Column("claimed_until", sa.Double(), nullable=True))
    op.add_column("destinations", sa.Column("error", sa.Text(), nullable=True))


def _add_lockouts() -> None:
    op.add_column("processes", sa.Column("token_key", sa.BigInteger(), nullable=True))
    op.add_column("runs", sa.Column("token_revoked_at", sa.Double(), nullable=True))


def _add_restarts() -> None:
    op.add_column("runs", sa.Column("faults", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("attempts", sa.Column("first_step_at", sa.Double(), nullable=True))
    op.add_column("findings", sa.Column("loop_id", sa.Text(), nullable=True))


def _add_gpus() -> None:
    """The server fills these from the runs that it has."""
    op.create_table(
        "gpus",
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("index", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("memory_total_mib", sa.Double()),
        sa.Column("lost", sa.Boolean(), nullable=False),
        sa.Column("simulated", sa.Boolean(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("uuid", "project", name=op.f("pk_gpus")),
    )
    op.create_table(
        "gpu_sightings",
        sa.Column("attempt_key", Key, nullable=False),
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        _link("gpu_sightings", "attempt_key", "attempts", "CASCADE"),
        sa.PrimaryKeyConstraint("attempt_key", "uuid", name=op.f("pk_gpu_sightings")),
    )
    op.create_index(
        op.f("ix_gpu_sightings_uuid_project_used_at"),
        "gpu_sightings",
        ["uuid", "project", "used_at"],
    )
    op.create_table(
        "gpu_faults",
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("run_key", Key, index=True),
        _link("gpu_faults", "run_key", "runs", "SET NULL"),
        sa.PrimaryKeyConstraint("uuid", "kind", "number", "source", name=op.f("pk_gpu_faults")),
    )
    op.create_table(
        "gpu_findings",
        sa.Column("finding_key", Key, nullable=False),
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("is_doubt", sa.Boolean(), nullable=False),
        _link("gpu_findings", "finding_key", "findings", "CASCADE"),
        sa.PrimaryKeyConstraint("finding_key", "uuid", name=op.f("pk_gpu_findings")),
    )
    op.create_table(
        "gpu_reviews",
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("by", sa.Text()),
        sa.PrimaryKeyConstraint("uuid", name=op.f("pk_gpu_reviews")),
    )
    op.create_table(
        "retired_hosts",
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("by", sa.Text()),
        sa.PrimaryKeyConstraint("host", name=op.f("pk_retired_hosts")),
    )
    op.create_table(
        "surveyed_runs",
        sa.Column("run_key", Key, nullable=False),
        sa.Column("heard_at", sa.Double(), nullable=False),
        sa.Column("verdicts", sa.BigInteger(), nullable=False),
        sa.Column("surveyed_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.JSON(), nullable=False),
        _link("surveyed_runs", "run_key", "runs", "CASCADE"),
        sa.PrimaryKeyConstraint("run_key", name=op.f("pk_surveyed_runs")),
    )
