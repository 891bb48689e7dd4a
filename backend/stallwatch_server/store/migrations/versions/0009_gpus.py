"""Each GPU's own history, and retired hosts. The server fills these from the runs that it has."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _link(table: str, column: str, parent: str, ondelete: str) -> sa.ForeignKeyConstraint:
    name = op.f(f"fk_{table}_{column}")
    return sa.ForeignKeyConstraint([column], [f"{parent}.key"], name, ondelete=ondelete)


def upgrade() -> None:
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
