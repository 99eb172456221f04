"""Torch as the rest of the package needs it: its private APIs, each with its reason, and what its ops do."""
