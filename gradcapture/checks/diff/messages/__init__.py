"""Puts differences into words."""
