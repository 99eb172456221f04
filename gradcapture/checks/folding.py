"""Turns drafts into findings: drops the silenced, merges the equal, and puts consequences under their cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePath

from msgspec import structs

from gradcapture.checks.finding import SEVERITIES, Finding
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.errors import ConfigError, nearest
from gradcapture.text.wording import modules_text, names_text, some, where

Key = tuple[str, str, object]


class Silencer:
    """Takes patterns of the form RULE or RULE:GLOB. The rule may be a glob too."""

    def __init__(self, patterns: Iterable[str], rules: Sequence[str]) -> None:
        self._patterns = [pattern.partition(":")[::2] for pattern in patterns]
        for rule, _ in self._patterns:
            if not any(fnmatchcase(name, rule) for name in rules):
                raise ConfigError(
                    f"there is no rule {rule!r} to ignore; did you mean {nearest(rule, rules, 1)[0]}? "
                    "To silence a parameter, module or file under every rule, write '*:GLOB'"
                )

    def filter(self, draft: Draft) -> Draft | None:
        """The draft without its silenced parameters, or None if nothing is left of it."""
        source = draft.place.source
        places = [draft.place.module]
        for file in (source.file, PurePath(source.file).name) if source else ():
            places += [file, f"{file}:{source and source.line}"]
        for rule, glob in self._patterns:
            if fnmatchcase(draft.rule, rule):
                left = tuple(name for name in draft.parameters if not fnmatchcase(name, glob))
                if not glob or any(fnmatchcase(place, glob) for place in places) or (draft.parameters and not left):
                    return None
                draft = structs.replace(draft, parameters=left)
        return draft


def _key(draft: Draft) -> Key:
    return draft.rule, draft.severity, draft.key


def fold(drafts: Sequence[Draft], rules: Mapping[str, Rule]) -> list[Finding]:
    """`rules` has causes before their effects."""
    order = {name: number for number, name in enumerate(rules)}
    causes = _Causes()
    tree: dict[Key, dict[Key, list[Draft]]] = {}
    for draft in sorted(drafts, key=lambda each: (each.step or 0, not each.is_cause, order[each.rule])):
        key = root = _key(draft)
        if draft.severity != "note" and not draft.is_cause:
            root = causes.of(draft, rules[draft.rule].follows) or key
        tree.setdefault(root, {root: []}).setdefault(key, []).append(draft)
        if draft.severity in ("error", "warning"):
            causes.add(draft, root)
    findings = []
    for branches in tree.values():
        cause, *effects = map(_merge, branches.values())
        findings.append(replace(cause, consequences=tuple(effects)))
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


class _Causes:
    """The findings so far, by rule and by the parameter that they harm."""

    def __init__(self) -> None:
        self._roots: dict[str, dict[str | None, Key]] = defaultdict(dict)

    def add(self, draft: Draft, root: Key) -> None:
        for name in (*draft.parameters, *[None] * draft.spreads):
            self._roots[draft.rule].setdefault(name, root)

    def of(self, draft: Draft, rules: Sequence[str]) -> Key | None:
        for roots in (self._roots[rule] for rule in rules):
            found = [roots[name] for name in (*draft.parameters, None) if name in roots]
            for root in found if draft.parameters else roots.values():
                if SEVERITIES.index(root[1]) <= SEVERITIES.index(draft.severity):  # never hide an error
                    return root
        return None


def _merge(drafts: list[Draft]) -> Finding:
    first = drafts[0]
    ranks = sorted({rank for own in {id(each.ranks): each.ranks for each in drafts}.values() for rank in own})
    steps = sorted({each.step for each in drafts if each.step is not None})
    parameters = list(dict.fromkeys(name for each in drafts for name in each.parameters))
    modules = modules_text(each.place.module for each in drafts if each.place.source == first.place.source)
    text = first.text.replace(NAMES, names_text(parameters)).replace(HERE, where(modules, first.place.source))
    scene = " in ".join(some(noun, own) for noun, own in (("rank", ranks), ("step", steps)) if own)
    opening = f"{'On' if ranks else 'In'} {scene}, {text}" if scene else text[:1].upper() + text[1:]
    return Finding(
        rule=first.rule,
        severity=first.severity,
        message=f"{opening} {first.fix}".strip(),
        ranks=ranks,
        step=first.step,
        parameters=parameters,
        module=first.place.module or None,
        source=first.place.source,
        rank=first.rank if first.rank is not None else next(iter(first.ranks), None),
        node=first.place.node,
    )
