"""Finds the top and the bottom of the iteration around each chosen step, and records what lies between."""
