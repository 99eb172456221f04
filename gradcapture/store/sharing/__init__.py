"""Reads the many graphs of a large job quickly, and shows each just as a plain read would.

A graph file is a program and a rank's own part (splitting.py). Two things are shared between files whose programs are
equal byte for byte:

- The decoded program. Each file still gets a graph of its own, built from that program and its own part, but only as
  far as it is looked at (lazy_graph.py).
- The results of `Graph.derive`. The function runs on a graph that notes each read of the rank's own part, and its
  result serves another rank only if every one of those reads gives the same there (derivations.py, watching.py).
"""

from gradcapture.store.sharing.reader import SharingReader

__all__ = ["SharingReader"]
