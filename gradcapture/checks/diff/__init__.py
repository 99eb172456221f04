"""`diff`: how a run departs from a reference. docs/diff.md describes the method."""

from gradcapture.checks.diff.alignment import Alignment, align
from gradcapture.checks.diff.comparison import diff
from gradcapture.checks.diff.result import Diff, Difference, Place

__all__ = ["Alignment", "Diff", "Difference", "Place", "align", "diff"]
