"""All that one group's values show: what agrees, what does not, and where that begins."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from gradcapture.checks.diff.flow import losses_of, own_gradient, upstream
from gradcapture.checks.diff.values.gradients import Noise, compare_gradients, compare_updates
from gradcapture.checks.diff.values.layouts import Fit
from gradcapture.checks.diff.values.markers import Marker, compare_markers, is_share
from gradcapture.checks.diff.values.pairing import Found, Pairing
from gradcapture.checks.diff.values.start import compare_start
from gradcapture.ir import Graph, Node, Snapshot


class Values:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.noise = Noise(pairing)
        self.start = compare_start(pairing, self.noise.names)
        self.rtol = self.start.rtol(pairing)
        self.gradients = compare_gradients(pairing, self.start, self.noise)
        self.markers, self.lacking = compare_markers(pairing, self.start)
        self._cleared: dict[Graph, set[Node]] = {}
        self.wrong_markers = [marker for marker in self.markers if self._is_wrong(marker)]

    @cached_property
    def updates(self) -> dict[str, Fit] | None:
        if self.gradients.missing or self.gradients.extra:
            return {}
        return compare_updates(self.pairing, self.start, self.noise)

    @property
    def differ(self) -> bool:
        return bool(self.gradients.differing or self.gradients.unreduced or self.wrong_markers)

    @property
    def only_scaled(self) -> bool:
        """Every gradient that differs does so by a constant factor, which other data would not do."""
        fits = self.gradients.differing
        sizes = (self.noise.wholes[name].numel for name in fits)
        return all(fit.ratio for fit in fits.values()) and any(size > 1 for size in sizes)

    def is_right(self, marker: Marker) -> bool:
        fit = marker.fit
        if fit is None or fit.agrees:
            return fit is not None
        if self.pairing.alike or not (marker.backward or marker.kind == "loss"):
            return False
        return is_share(fit.ratio, self.start.batch_parts, self.rtol)

    def _is_wrong(self, marker: Marker) -> bool:
        if marker.fit is None or self.is_right(marker):
            return False
        if self.pairing.alike:
            return True
        if marker.kind == "loss" or not marker.certain:
            return False
        scaled = marker.backward and marker.fit.ratio
        if scaled and self.gradients.differing and not self.gradients.agreeing and self.only_scaled:
            return False  # The gradients say it better.
        if scaled and not self.gradients.differing and self._shares_ratio(marker):
            return False  # The job scales its loss one way and its gradients back.
        # One that leads to something right is right too, in a layout that we did not think of.
        return not any(self._leads_to_agreement(*found) for found in marker.pieces)

    def _shares_ratio(self, marker: Marker) -> bool:
        """The gradient of the loss was scaled, and not just this one."""
        assert marker.fit and marker.fit.ratio
        others = (each.fit for each in self.markers if each.backward and each.reference[1].at < marker.reference[1].at)
        ratios = [fit.ratio or 1.0 for fit in others if fit and (fit.agrees or fit.ratio)]
        if not ratios:
            return not any(snapshot.call or marker.kind == "input" for _, snapshot in marker.pieces)
        return is_share(marker.fit.ratio / ratios[0], self.start.batch_parts, self.rtol)

    def _leads_to_agreement(self, graph: Graph, snapshot: Snapshot) -> bool:
        producers = graph.producers(snapshot)
        return bool(producers) and self.cleared(graph).issuperset(producers)

    def cleared(self, graph: Graph) -> set[Node]:
        """The nodes that something which agrees with the reference was computed from."""
        if graph not in self._cleared:
            self._cleared[graph] = upstream(graph, self._evidence(graph))
            if self.only_scaled:  # Forward is right, or the gradients would not be multiples.
                before = upstream(graph, self._own(graph, list(self.gradients.differing)))
                self._cleared[graph] |= {node for node in before if node.phase == "forward"}
        return self._cleared[graph]

    def _own(self, graph: Graph, names: list[str]) -> Iterator[Snapshot]:
        held = self.pairing.own_names.get(graph, {})
        for name in names:
            for own in held.get(name, ()):
                if own in graph.gradients:
                    yield own_gradient(graph, own)

    def _evidence(self, graph: Graph) -> Iterator[Snapshot]:
        yield from self._own(graph, [*self.gradients.agreeing, *self.gradients.unreduced])
        for marker in self.markers:
            telling = not marker.trivial or marker.kind == "loss"
            if telling and self.is_right(marker) and marker.fit and marker.fit.ordered:
                yield from (snapshot for holder, snapshot in marker.pieces if holder is graph)

    def wrong_gradient(self, name: str) -> Found:
        """The run's own gradient of a parameter, on the first rank where it is wrong."""
        fit = self.gradients.differing.get(name) or self.gradients.unreduced[name]
        held = [(graph, own) for graph, own in self.pairing.holders[name] if own in graph.gradients]
        graph, own = next(((graph, own) for graph, own in held if graph.rank in fit.wrong), held[0])
        return graph, own_gradient(graph, own)

    def suspects(self, found: Found) -> set[Node]:
        """The nodes that a wrong tensor was computed from, and nothing that agrees."""
        return upstream(found[0], [found[1]], stop=self.cleared(found[0]))

    def first_wrong(self) -> tuple[Marker | None, Found] | None:
        """The first marker that differs, unless a gradient nearer the loss does."""
        name = next(iter(self.gradients.differing), None)
        for marker in self.wrong_markers[:1]:
            graph, snapshot = marker.reference
            if name is None or name not in graph.gradients or snapshot.at <= own_gradient(graph, name).at:
                ranks = marker.fit.wrong if marker.fit else ()
                return marker, next((found for found in marker.pieces if found[0].rank in ranks), marker.pieces[0])
        return None if name is None else (None, self.wrong_gradient(name))

    def loss_ratio(self) -> float | None:
        """What backward started from, summed over micro-batches and averaged over ranks, over the reference's."""
        totals = []
        for graphs in (self.pairing.reference, self.pairing.run):
            losses = [[each.stats.sum for each in losses_of(graph) if each.stats] for graph in graphs]
            totals.append(sum(map(sum, losses)) / max(sum(map(bool, losses)), 1))
        return totals[1] / totals[0] if all(totals) else None
