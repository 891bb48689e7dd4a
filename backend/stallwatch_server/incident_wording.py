"""How an incident's end is told, in the same words on pages, in alerts and by commands."""

from __future__ import annotations

from stallwatch._core.findings import Closing, Finding
from stallwatch._core.wording import duration

_CLOSINGS: dict[Closing | None, str] = {
    "recovered": "Resolved after {}",
    "explained": "Explained by another finding after {}",
    "finished": "Lasted {}, until the job finished",
    "failed": "Lasted {}, until the job failed",
    "stopped": "Lasted {}, until the job was stopped",
    "killed": "Lasted {}, until --on-hang ended the ranks",
    "restarted": "Lasted {}, until the job was started again",
    None: "Closed after {}",  # stored by a release that did not record how
}


def lasted_s(finding: Finding, now: float) -> float:
    """The incident's one duration: from the fault to its end, or to ``now`` while it is open."""
    end = now if finding.resolved_at is None else finding.resolved_at
    return max(end - (finding.began_at or finding.opened_at), 0.0)


def closing_words(finding: Finding) -> str | None:
    if finding.resolved_at is None:
        return None
    words = _CLOSINGS.get(finding.closed_as, _CLOSINGS[None])
    return words.format(duration(lasted_s(finding, finding.resolved_at)))
