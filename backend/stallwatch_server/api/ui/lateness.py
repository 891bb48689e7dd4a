"""The heatmap's numbers: who works longer than its peers, and which stage than the others."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, get_args

import numpy as np

from stallwatch._core.lanes import WorkerLane
from stallwatch._core.places import Place
from stallwatch_server.api.replies import Lateness, LatenessBand, LatenessRow, Order
from stallwatch_server.api.ui.window import lane_order, lower_median
from stallwatch_server.store.series.charts import Reading
from stallwatch_server.store.series.packing import Floats

K = TypeVar("K")
MAX_ROWS = 32  # and at most one more for each band
MAX_BANDS = 32


class _Band(NamedTuple):
    """Sorts by number, with the workers that have none last."""

    role: str = ""
    number: float = math.inf
    label: str = "other"


class Seat(NamedTuple):
    """Where a rank is, in the job and in the cluster."""

    place: Place = Place()
    host: str = ""

    @functools.lru_cache(maxsize=2**14)  # noqa: B019 (a seat is a small value)
    def band(self, order: Order) -> _Band:
        if order == "rank":
            return _Band(label="")
        if order in ("host", "role"):
            name = self.host if order == "host" else self.place.role
            return _Band(number=0, label=name) if name else _Band()
        index, role = getattr(self.place, order), self.place.role or ""
        if index is None:
            return _Band(role, label=role or "other")
        return _Band(role, index, f"{role} {order} {index}".strip())


_NO_SEAT = Seat()


def lateness(
    reading: Reading, busy_ms: Floats, step_ms: Floats, seats: Mapping[int, Seat], wanted: str
) -> Lateness | None:
    """In percent of the step. Peers are the workers of one role and stage.

    Many workers share a row, which shows its latest one: an average would hide one among 1,024.
    """
    if len(reading.lanes) < 2:
        return None
    by_rank, timed = lane_order(reading.lanes), np.isfinite(reading.times)
    names = np.array(reading.lanes)[by_rank]
    busy_ms, step_ms = busy_ms[timed][:, by_rank], step_ms[timed][:, by_rank]
    workers = [_seat(seats, lane) for lane in names.tolist()]
    peers = _positions(worker.band("stage") for worker in workers)
    late = np.full_like(busy_ms, np.nan)
    usual_ms: dict[_Band, Floats] = {}
    period_ms: dict[_Band, Floats] = {}
    for band, own in peers.items():
        usual_ms[band], period_ms[band] = (lower_median(ms[:, own]) for ms in (busy_ms, step_ms))
        if len(own) > 1:
            late[:, own] = _percent(busy_ms[:, own].T - usual_ms[band], period_ms[band]).T
    heavy = _heavy_stages(usual_ms, period_ms)
    orders = _orders(workers, any(len(own) > 1 for own in peers.values()), bool(heavy))
    if not orders:
        return None
    # By default, peers are next to each other.
    order = next(o for name in (wanted, "stage", "role", "rank") for o in orders if o == name)
    members = _positions(worker.band(order) for worker in workers)
    keys = list(members) if order == "host" else sorted(members)  # hosts go by their first ranks
    size, together = math.ceil(len(names) / MAX_ROWS), math.ceil(len(keys) / MAX_BANDS)
    rows: list[LatenessRow] = []
    bands = []
    for same in _chunks(keys, together):
        own = [at for key in same for at in members[key]]
        loads = [heavy[key] for key in same if key in heavy and order == "stage"]
        # A stage of one rank has no peers, and shows only as a whole.
        has_peers = order != "stage" or any(len(members[key]) > 1 for key in same)
        parts = _chunks(own, size) if has_peers or not loads else []
        rows += [_row(names[part].tolist(), late[:, part]) for part in parts]
        bands.append(
            LatenessBand(
                label=" to ".join(dict.fromkeys([same[0].label, same[-1].label])),
                rows=len(parts),
                stage_percent=np.fmax.reduce(loads).tolist() if loads else None,
            )
        )
    return Lateness(
        times=reading.times[timed].tolist(),
        step_ranges=[] if reading.step_ranges is None else reading.step_ranges[timed].tolist(),
        rows=rows,
        bands=bands,
        order=order,
        orders=orders,
    )


def peer_groups(seats: Mapping[int, Seat], lanes: Iterable[str]) -> dict[str, list[int]]:
    """The positions of the lanes of each role and stage, by its name."""
    peers = _positions(_seat(seats, lane).band("stage") for lane in lanes)
    return {band.label: peers[band] for band in sorted(peers)}


def _seat(seats: Mapping[int, Seat], lane: str) -> Seat:
    parsed = WorkerLane.parse(lane)
    return seats.get(parsed.rank, _NO_SEAT) if parsed else _NO_SEAT


def _heavy_stages(
    usual_ms: dict[_Band, Floats], period_ms: dict[_Band, Floats]
) -> dict[_Band, Floats]:
    """How much longer each stage's typical rank works than that of its role's typical stage."""
    stages = [band for band in usual_ms if math.isfinite(band.number)]
    heavy = {}
    for own in _positions(stage.role for stage in stages).values():
        typical_ms = lower_median(np.column_stack([usual_ms[stages[at]] for at in own]))
        for stage in (stages[at] for at in own if len(own) > 1):
            heavy[stage] = _percent(usual_ms[stage] - typical_ms, period_ms[stage])
    return heavy


def _orders(workers: Sequence[Seat], has_peers: bool, has_stages: bool) -> list[Order]:
    """Those that tell some workers from others."""
    if not has_peers:
        return ["stage"] if has_stages else []
    distinct = set(workers)

    def divides(order: Order) -> bool:
        if order in ("role", "host"):
            return len({worker.band(order) for worker in distinct}) > 1
        return len({getattr(worker.place, order) for worker in distinct} - {None}) > 1

    return [order for order in get_args(Order) if order == "rank" or divides(order)]


def _row(names: list[str], late: Floats) -> LatenessRow:
    return LatenessRow(
        first=names[0],
        last=names[-1],
        percent=np.fmax.reduce(late, axis=1).tolist(),
        latest=[names[at] for at in np.fmax(late, -1).argmax(axis=1)],
    )


def _percent(excess_ms: Floats, step_ms: Floats) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.rint(np.maximum(100 * excess_ms / step_ms, 0)))


def _positions(keys: Iterable[K]) -> dict[K, list[int]]:
    found: dict[K, list[int]] = {}
    for at, key in enumerate(keys):
        found.setdefault(key, []).append(at)
    return found


def _chunks(items: list[K], size: int) -> list[list[K]]:
    return [items[at : at + size] for at in range(0, len(items), size)]
