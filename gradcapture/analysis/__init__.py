"""Answers about a graph or a step, for rules, passes and reports alike. Nothing here changes a graph."""
