"""Graphs as text and pictures. Nothing here imports torch."""
