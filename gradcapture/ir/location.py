"""Where a node is, for those who speak of it after its graph is gone."""

from __future__ import annotations

from msgspec import Struct

from gradcapture.ir.node import Node, Source


class Location(Struct, frozen=True):
    """A node, as far as a finding needs it once its graph is gone."""

    node: int | None = None
    op: str = ""
    module: str = ""
    source: Source | None = None


def location_of(node: Node | None) -> Location:
    return Location(node.id, node.op, node.module, node.source) if node else Location()
