"""From the user's patterns to the gradients that they name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gradcapture.errors import ConfigError, nearest
from gradcapture.ir import Graph, Snapshot
from gradcapture.ir.names import current_pattern
from gradcapture.passes.select.leftovers import leftover_gradients

KINDS = ("param", "marker", "input")
"""In the order in which a pattern without a prefix tries them."""


@dataclass
class Targets:
    """The gradients wanted of one rank, as they will stand in the result's tables."""

    gradients: dict[str, Snapshot] = field(default_factory=dict)
    input_gradients: dict[str, Snapshot] = field(default_factory=dict)
    markers: dict[str, list[Snapshot]] = field(default_factory=dict)

    def snapshots(self) -> Iterator[Snapshot]:
        yield from self.gradients.values()
        yield from self.input_gradients.values()
        for occurrences in self.markers.values():
            yield from occurrences

    def within(self, selection: Graph) -> Targets:
        """The same gradients in a graph that was cut down to them."""
        markers = {name: selection.markers[name] for name in self.markers}
        return Targets(selection.gradients, selection.input_gradients, markers)


class GradientNames:
    """All that a pattern may match in one graph."""

    def __init__(self, graph: Graph, local: bool = False) -> None:
        self.keys: dict[str, dict[str, list[str]]] = {kind: defaultdict(list) for kind in KINDS}
        """By kind and name, the keys of its gradients in the graph's tables; none if it has no gradient."""
        self.leftovers = leftover_gradients(graph)
        gradients = dict.fromkeys((*graph.gradients, *(graph.local_gradients if local else ())))
        for name in {**graph.parameters, **gradients}:
            aliases = graph.parameters[name].aliases if name in graph.parameters else ()
            is_computed = name in gradients and name not in self.leftovers
            for alias in (name, *aliases):
                self.keys["param"][alias] += [name] if is_computed else []
        for name in {**graph.inputs, **graph.input_gradients}:
            for alias in dict.fromkeys((name, name.partition("@")[0])):
                self.keys["input"][alias] += [name] if name in graph.input_gradients else []
        for name, occurrences in graph.markers.items():
            if f"{name}.grad" in graph.markers:
                self.keys["marker"][name] += [f"{name}.grad"]
            elif any(item.phase == "backward" and not item.recompute for item in occurrences):
                for alias in dict.fromkeys((name, name.removesuffix(".grad"))):  # It is itself part of backward.
                    self.keys["marker"][alias] += [name]
            else:
                self.keys["marker"][name] += []

    def matching(self, kind: str, glob: str) -> list[str]:
        names = self.keys[kind]
        if kind == "param":
            glob = current_pattern(glob, names)
        return [glob] if glob in names else [name for name in names if fnmatchcase(name, glob)]

    def gradients(self, kind: str, glob: str) -> list[str]:
        return [key for name in self.matching(kind, glob) for key in self.keys[kind][name]]


def patterns_of(wrt: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError('wrt takes one or more names or globs as text, such as ["head.weight", "*.attn.*"]')
    return patterns


def resolve(pattern: str, names: Sequence[GradientNames]) -> tuple[str, str] | None:
    """The kind that a pattern means in these graphs, and its glob."""
    kinds, glob = _parse(pattern)
    return next(((kind, glob) for kind in kinds if any(found.gradients(kind, glob) for found in names)), None)


def no_match(pattern: str, names: Sequence[GradientNames], where: str) -> ConfigError:
    kinds, glob = _parse(pattern)
    known = sorted({name for found in names for kind in kinds for name in found.matching(kind, glob)})
    if known:
        shown = ", ".join(map(repr, known[:3])) + (", ..." if len(known) > 3 else "")
        if any(found.leftovers.intersection(known) for found in names):
            reason = (
                "its .grad holds zeros or what an earlier step left there, as far as the recorded ops show. "
                "Choose a step whose backward pass reaches it"
            )
        else:
            reason = "it does not require one, or backward did not reach it"
        return ConfigError(f"{pattern!r} matches {shown}, but no gradient was computed for that {where}: {reason}")
    options = {
        name if kind == "param" else f"{kind}:{name}": name
        for found in names
        for kind in KINDS
        for name, keys in found.keys[kind].items()
        if keys
    }
    if not options:
        return ConfigError(f"{pattern!r} matches nothing {where}, where no gradient was computed")
    near = nearest(glob, dict.fromkeys(options.values()))
    listed = ", ".join(repr(option) for name in near for option, plain in options.items() if plain == name)
    what = "parameter, marker or input" if len(kinds) > 1 else kinds[0].replace("param", "parameter")
    return ConfigError(f"{pattern!r} matches no {what} {where}; the nearest names are {listed}")


def _parse(pattern: str) -> tuple[tuple[str, ...], str]:
    kind, colon, glob = pattern.partition(":")
    return ((kind,), glob) if colon and kind in KINDS else (KINDS, pattern)
