"""Findings as `gradcapture check` prints them."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from gradcapture.analysis.groups import Groups
from gradcapture.checks.finding import SEVERITIES, Finding
from gradcapture.ir import Run
from gradcapture.text.notation import clipped, counted, printable
from gradcapture.text.wording import line, some

WIDTH = 110


def findings_text(run: Run, findings: Sequence[Finding], groups: Groups) -> str:
    sections = [list(_finding(finding)) for finding in findings]
    sections.append([*(row for text in groups.lines() for row in _wrapped(text, "", "  ")), _total(run, findings)])
    return "\n\n".join("\n".join(rows) for rows in sections) + "\n"


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    options = {"initial_indent": first, "subsequent_indent": rest}
    return textwrap.wrap(printable(text), WIDTH, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]


def _finding(finding: Finding) -> Iterator[str]:
    yield f"{finding.severity}: {finding.rule}"
    yield from _wrapped(finding.message, "  ", "  ")
    if finding.source and finding.source.text:
        yield printable(f"    {line(finding.source)}: {clipped(finding.source.text, WIDTH)}")
    for each in finding.consequences:
        yield f"  consequence: {each.rule}"
        yield from _wrapped(each.message, "    ", "    ")


def _total(run: Run, findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    nouns = {"advice": "tip"}
    parts = [counted(counts[severity], nouns.get(severity, severity)) for severity in SEVERITIES if counts[severity]]
    verdict = ", ".join(parts if counts["error"] or counts["warning"] else ["no fault found", *parts])
    return f"Checked {some('rank', run.ranks)}, {some('step', run.steps) if run.steps else 'no steps'}: {verdict}."
