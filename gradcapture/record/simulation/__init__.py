"""Ranks of a world that does not exist: a fake process group, and optionally fake tensors."""
