"""Shares out the time of steps that were not split into computing and waiting."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from stallwatch._core.columns import SPLIT_COLUMNS
from stallwatch_server.store.series.buckets import Buckets
from stallwatch_server.store.series.catalog import Series

_UNSPLIT, _PARTS = "unsplit_ms", ("forward_ms", "backward_ms", "wait_ms")


def also_needed(source: Series, columns: Collection[str]) -> list[str]:
    """Empty, unless some of these columns lack the steps that were not split."""
    is_affected = source.kind == "steps" and _UNSPLIT in source.columns
    return [_UNSPLIT, *_PARTS] if is_affected and set(columns) & set(SPLIT_COLUMNS) else []


def share_out(columns: dict[str, Buckets], source: Series) -> None:
    """As in the split steps of the same bucket. The lowest and highest stay those measured."""
    unsplit, split_ms = columns[_UNSPLIT], sum(columns[name].total for name in _PARTS)
    with np.errstate(invalid="ignore", divide="ignore"):
        growth = np.where(split_ms > 0, 1 + unsplit.total / split_ms, 1)
    for name in columns.keys() & source.columns.keys() & set(SPLIT_COLUMNS):
        columns[name].total[:] *= growth
        columns[name].count[:] += unsplit.count * (columns[name].count > 0)
