"""A graph as boxes and arrows: the `dot` and `svg` formats."""
