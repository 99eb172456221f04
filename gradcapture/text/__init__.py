"""The notation and wording that every message shares, and writing to the terminal."""
