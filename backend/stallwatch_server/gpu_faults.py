"""What is remembered of a GPU's faults. The kinds are stored."""

from typing import Literal, NamedTuple

# `ecc_count` is the counter as a job first read it, and `ecc` is a rise while the job ran.
FaultKind = Literal["lost", "xid", "ecc", "ecc_count"]


class Fault(NamedTuple):
    uuid: str
    kind: FaultKind
    number: int  # the Xid, or the count of uncorrectable errors; 0 for an `ecc` that has none
    source: str  # who reported it, then a space and whatever tells it from that one's others
    at: float
    run_key: int | None  # only of a run that used the GPU

    @property
    def reporter(self) -> str:
        return self.source.partition(" ")[0]
