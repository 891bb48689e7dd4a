"""Times phases on the GPU. On CUDA the host's clock measures launches, not work.

A mark records an event on the step's stream, and is passed on once a later look finds that
event complete. Nothing here waits for the device, and only the threads that train call it.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from stallwatch._core.phases import Phase
from stallwatch._probes.event_budget import EventBudget
from stallwatch._probes.host_copies import HostCopies
from stallwatch._probes.timeline import (
    Increment,
    Loss,
    Mark,
    Note,
    Reading,
    Replicas,
    StepEnd,
    Unsplit,
    timeline,
)

COLLECT_AT_MARKS = 128
COLLECT_AFTER_S = 0.5  # or a long step's row would wait for the end of the next step
MAX_PENDING_MARKS = 4096
_DRIFT = 1e-4  # more than a device's clock can gain on the host's


# A mark, its events by device, and the marks before it that got none.
_Timed = tuple[Mark, dict[int, Any], list[Mark]]


class Position(NamedTuple):
    """How far the device has got."""

    phase: Phase | None  # None once it has run dry
    # When the host entered that stay, and left it.
    since: float = math.inf
    until: float = math.inf


class DeviceClock:
    def __init__(self) -> None:
        self._copies = HostCopies(4 * MAX_PENDING_MARKS)
        self.reset()

    def reset(self) -> None:
        self.captures = 0  # CUDA graphs being captured: any event call would break them
        self._cuda: Any = None
        self._streams: dict[int, Any] = {}
        self._pool: defaultdict[int, list[Any]] = defaultdict(list)
        self.budget = EventBudget()
        self._pending: deque[_Timed] = deque()
        self._last: _Timed | None = None
        self._spared: list[Mark] = []  # since the last that is pending
        self._lag_ms: dict[int, float] = {}
        self._collected_at = 0.0
        self._broken = False

    @property
    def is_usable(self) -> bool:
        return bool(self._streams) and not self.captures and not self._broken

    def use(self, cuda: Any, devices: Sequence[int]) -> None:
        """Time on these devices' current streams. The job must have used each of them already."""
        if not self.captures and not self._broken:
            self._cuda = cuda
            self._streams = {device: cuda.current_stream(device) for device in devices}
            timeline.record = self.record

    def follow_streams(self) -> None:
        if self._streams:
            self.use(self._cuda, list(self._streams))

    def times(self, stream: Any) -> bool:
        return self.is_usable and stream in self._streams.values()

    def start_copy(self, tensor: Any) -> Any:
        """For the note of the next mark, whose event then tells that the number has arrived."""
        # Not during a capture, nor from a stream that the event says nothing about.
        if self.is_usable and self.times(self._cuda.current_stream(tensor.device)):
            with contextlib.suppress(RuntimeError):  # a CUDA error is the job's to report
                return self._copies.start(tensor)
        return None

    def has_reached(self, at: float) -> bool:
        """Whether the device is known to have passed a mark that was made after that time."""
        return self._last is not None and bool(self._last[1]) and self._last[0][1] > at

    def stamp(self, device: int, stream: Any = None) -> Any:
        """A pooled event, recorded now; None after a CUDA error, which is the job's to report."""
        try:
            pool = self._pool[device]
            event = pool.pop() if pool else self._cuda.Event(enable_timing=True)
            event.record(stream or self._cuda.current_stream(device))
        except RuntimeError:
            self._broken = True
            return None
        return event

    def record(self, mark: Mark) -> None:
        if self.budget.spares(mark) and self.is_usable:
            self._spared.append(mark)
            return
        events = {}
        if self.is_usable and len(self._pending) < MAX_PENDING_MARKS:
            events = {device: self.stamp(device, on) for device, on in self._streams.items()}
        self._pending.append((mark, events, self._spared))
        self._spared = []
        is_due = type(mark[2]) is StepEnd or mark[1] - self._collected_at >= COLLECT_AFTER_S
        if is_due or len(self._pending) % COLLECT_AT_MARKS == 0:
            self._collected_at = mark[1]
            self.collect()

    def collect(self) -> None:
        """Pass on the marks that the device has reached."""
        if self.captures:
            return
        if self.is_usable:
            try:
                # A query from a thread whose current device is another would open a context there.
                with self._cuda.device(next(iter(self._streams))):
                    while self._pending and _complete(self._pending[0][1]):
                        self._pass_on()
            except RuntimeError:
                self._broken = True
        if not self.is_usable or len(self._pending) >= 2 * MAX_PENDING_MARKS:
            self.give_up()

    def give_up(self) -> None:
        """Pass on the remaining marks with the host's times."""
        self._last = None
        while self._pending:
            (phase, at, note, _), _, spared = self._pending.popleft()
            timeline.marks.extend(spared)
            timeline.marks.append((phase, at, None if _is_from_device(note) else note, None))
        timeline.marks.extend(self._spared)
        self._spared = []

    def position(self) -> Position | None:
        """The one call made from another thread, and only during a suspected stall."""
        last, pending, streams = self._last, list(self._pending), list(self._streams.values())
        if not self.is_usable:
            return None
        reached = last[0] if last else None
        with self._cuda.device(streams[0].device):
            if all(stream.query() for stream in streams):
                return Position(None)
            for mark, events, _ in pending:
                if not _complete(events):
                    return Position(*reached[:2], until=mark[1]) if reached else None
                reached = mark
        return Position(*reached[:2]) if reached else None

    def _pass_on(self) -> None:
        mark, events, spared = self._pending[0]
        phase, at, note, _ = mark
        device_ms = None
        if self._last is not None:
            (_, last_at, _, _), last_events, _ = self._last
            if events and events.keys() == last_events.keys():
                spans = {d: last_events[d].elapsed_time(event) for d, event in events.items()}
                device_ms = self._combine(spans, (at - last_at) * 1000)
            for device, event in last_events.items():
                self._pool[device].append(event)
        if type(note) is Replicas:
            self._resolve_replicas(note)
        elif _is_from_device(note):
            note = note._replace(amount=float(note.amount)) if events else None
        self._last = self._pending.popleft()
        if spared:
            timeline.marks.append((*spared[0][:2], Unsplit(), 0.0))
            timeline.marks.extend([(*one[:3], 0.0) for one in spared])
        timeline.marks.append((phase, at, note, device_ms))

    def _combine(self, spans_ms: dict[int, float], host_ms: float) -> float:
        """On several devices, a phase ends when the last of them has finished it.

        Events on different devices cannot be compared, so each device's lag behind the host is
        tracked instead. It cannot be negative, and that anchors it whenever the device idles.
        """
        if len(spans_ms) == 1:
            return max(*spans_ms.values(), 0.0)
        before = max(self._lag_ms.get(device, 0.0) for device in spans_ms)
        self._lag_ms = {
            device: max(self._lag_ms.get(device, 0.0) + span_ms - host_ms * (1 + _DRIFT), 0.0)
            for device, span_ms in spans_ms.items()
        }
        return max(host_ms + max(self._lag_ms.values()) - before, 0.0)

    def _resolve_replicas(self, note: Replicas) -> None:
        for replica in note.replicas:
            if replica.start is not None and replica.end is not None and replica.end.query():
                replica.device_ms = replica.start.elapsed_time(replica.end)
                self._pool[replica.device] += (replica.start, replica.end)
            replica.start = replica.end = None


def _is_from_device(note: Note) -> TypeGuard[Increment | Loss | Reading]:
    return isinstance(note, (Increment, Loss, Reading)) and not isinstance(
        note.amount, (int, float)
    )


def _complete(events: dict[int, Any]) -> bool:
    return all(event is None or event.query() for event in events.values())


device_clock = DeviceClock()
