"""How an incident's length, cost and end are told: the same on pages, in alerts and by commands."""

from __future__ import annotations

from stallwatch._core.findings import Closing, Finding
from stallwatch._core.wording import duration

_CLOSINGS: dict[Closing | None, str] = {
    "recovered": "Resolved after {lasted}",
    "explained": "Explained by another finding after {lasted}",
    "withdrawn": "Withdrawn after later reports",
    "finished": "The job finished after {lasted} of this",
    "failed": "The job failed after {lasted} of this",
    "stopped": "The job was stopped{by} after {lasted} of this",
    "killed": "--on-hang ended the ranks after {lasted} of this",
    "lost": "The job fell silent after {lasted} of this",
    "ended": "The attempt ended after {lasted} of this",
    "restarted": "Training again after {lasted}",
    "retried": "Started again after {lasted}, which may not have mended it",
    None: "Resolved after {lasted}",  # stored by a release that did not record how
}
_DIED = "The job was killed{by} after {lasted} of this"


def lasted_s(finding: Finding, now: float) -> float:
    """The incident's one duration: from the fault to its end, or to ``now`` while it goes on."""
    end = next(at for at in (finding.closed_at, finding.resolved_at, now) if at is not None)
    return max(end - (finding.opened_at if finding.began_at is None else finding.began_at), 0.0)


def is_closed(finding: Finding) -> bool:
    return finding.closed_as is not None or finding.state != "open"


def is_at_its_end(finding: Finding) -> bool:
    """Whether it is part of how its attempt stands, or of how that ended."""
    if finding.kind in ("hang", "pause") and finding.closed_as == "finished":
        return False  # the job got past it after all
    return finding.state == "open" or finding.outlasted_attempt


def closing_event(finding: Finding) -> str:
    """Only a job that is seen to work again makes a ``resolved``."""
    return "resolved" if finding.closed_as in ("recovered", "restarted", None) else "ended"


def closing_words(finding: Finding) -> str | None:
    """None while it goes on."""
    if not is_closed(finding):
        return None
    signal = finding.evidence.get("ended_by")
    words = _CLOSINGS.get(finding.closed_as, _CLOSINGS["ended"])
    words = _DIED if signal and finding.closed_as == "failed" else words
    lasted = duration(lasted_s(finding, finding.confirmed_at))
    return words.format(lasted=lasted, by=f" by {signal}" if signal else "")


def cost_words(finding: Finding) -> str | None:
    evidence, parts = finding.evidence, []
    if (stalled_s := evidence.get("stalled_s")) and not is_closed(finding):
        parts.append(f"stalled for {duration(stalled_s)}")
    if share := evidence.get("cost_share"):
        parts.append(f"{share:.0%} of step time")
    if (hours := evidence.get("gpu_hours_lost") or 0) >= 0.005:
        parts.append(f"{hours:,.2f} GPU-hours lost")
    return ", ".join(parts) or None
