"""Findings as text for a terminal."""

from __future__ import annotations

import textwrap

from stallwatch._core.findings import Finding
from stallwatch._core.wording import numbered, sentence, with_verb

_WIDTH = 100


def as_text(finding: Finding) -> str:
    evidence, lines = finding.evidence, [f"{finding.title} [{finding.cause}]"]
    if place := finding.location:
        lines.append(f"  at {place.file}:{place.line}, in {place.function}")
        lines += [f"     {place.source}"] if place.source else []
    if finding.cause != "exception" and (message := evidence.get("error", {}).get("message")):
        lines.append("  > " + textwrap.shorten(message, 3 * _WIDTH, placeholder=" ..."))
    for wait in evidence.get("waits", ()):
        verbs = ("waited", "waited") if finding.kind == "crash" else ("waits", "wait")
        who = with_verb("rank", wait["ranks"], *verbs)
        whom = f" for {numbered('rank', wait['for_ranks'])}" if wait["for_ranks"] else ""
        lines.append(f"  - {sentence(who)} in {wait['operation'] or 'a collective'}{whom}")
    if missing := evidence.get("ranks_without_dump"):
        lines.append(f"  - There is no dump from {numbered('rank', missing)}")
    for paragraph in filter(None, (finding.advice, evidence.get("bystanders"))):
        lines += textwrap.wrap(
            paragraph, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
    return "\n".join(lines)


def show(text: str) -> None:
    """A log's own control characters must not reach the terminal."""
    print("".join(char for char in text if char == "\n" or char.isprintable()))
