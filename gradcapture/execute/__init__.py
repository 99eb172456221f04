"""Graphs that run again: replayed, made functional, or turned into FX. Everything here needs torch."""
