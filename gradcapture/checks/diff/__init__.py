"""`diff`: how a run departs from a reference. docs/diff.md describes the method.

`sides` chooses the graphs to compare. `structure` compares their ops, and `values` their tensors. `comparison` runs
both for each step, `messages` words what they found, and `difference_list` lists each cause once.
"""

from gradcapture.checks.diff.comparison import diff
from gradcapture.checks.diff.result import Diff, Difference, GraphNodes
from gradcapture.checks.diff.structure.alignment import Alignment, align

__all__ = ["Alignment", "Diff", "Difference", "GraphNodes", "align", "diff"]
