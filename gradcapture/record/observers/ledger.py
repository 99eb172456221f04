"""Kept for record/job/, until it imports from `parameters`."""

from gradcapture.record.observers.parameters import optimizer_parameters

__all__ = ["optimizer_parameters"]
