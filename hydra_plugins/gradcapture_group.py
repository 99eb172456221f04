"""Gives every Hydra app the config group `gradcapture`. Hydra imports whatever is in this namespace package."""

from gradcapture.integrations.hydra_group import register

register()
