"""A graph's timeline, cut into the runs of ops that stand under one heading in the `code` format."""

from __future__ import annotations

from msgspec import Struct

from gradcapture.ir import Graph, Node, Snapshot
from gradcapture.render.blocks import EnclosingBlock, timeline


class Paragraph(Struct):
    """Consecutive nodes from one place, or a marker. An excerpt has all of a paragraph or none of it."""

    first: Node | Snapshot
    blocks: tuple[EnclosingBlock, ...]
    nodes: list[Node]
    title: str | None = None
    text: str | None = None
    """The statements, once an excerpt has spelled them, if they read the same in every excerpt."""


def paragraphs(graph: Graph) -> list[Paragraph]:
    found: list[Paragraph] = []
    first: Node | None = None
    for item, blocks in timeline(graph):
        if not isinstance(item, Node):
            found.append(Paragraph(item, blocks, []))
            first = None
        elif (
            first is not None
            and item.forward == first.forward
            and item.source is first.source
            and item.module == first.module
            and item.autograd == first.autograd
            and item.scope == first.scope
            and item.phase == first.phase
            and item.microbatch == first.microbatch
            and item.recompute == first.recompute
            and item.call is first.call
            and item.collective is None  # A collective names its caller.
            and blocks == found[-1].blocks
        ):
            found[-1].nodes.append(item)
        else:
            found.append(Paragraph(item, blocks, [item]))
            first = item
    return found
