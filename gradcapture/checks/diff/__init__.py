"""`diff`: how a run departs from a reference. docs/diff.md describes the method."""

from gradcapture.checks.diff.comparison import diff
from gradcapture.checks.diff.result import Diff, Difference, Place
from gradcapture.checks.diff.structure.alignment import Alignment, align

__all__ = ["Alignment", "Diff", "Difference", "Place", "align", "diff"]
