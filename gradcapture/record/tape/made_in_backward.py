"""Numbers for the autograd nodes that a device's thread makes, in a backward pass that builds a graph.

Each thread counts its sequence numbers from 0, and a node does not say which thread made it. So those that the pass
has made are found by a walk, and get a new number in their metadata. To set the sequence number itself would change
the order in which the engine runs them, and with it the job's results.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from typing import Any

import torch

from gradcapture.torchapi.private import sequence_nr

_KEY = "gradcapture.number"
_numbers = itertools.count(-1, -1)
"""Unique in the process, since a node may outlive its step."""


def number_of(node: Any) -> int:
    return node.metadata.get(_KEY) or sequence_nr(node)


def renumber(node: Any) -> int:
    node.metadata[_KEY] = next(_numbers)
    return node.metadata[_KEY]


def nodes_behind(roots: Iterable[Any], known: Container[Any] = ()) -> set[Any]:
    """The autograd nodes that some tensors or gradient edges come from, up to the known ones."""
    found = set()
    waiting = [root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None) for root in roots]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in known:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
