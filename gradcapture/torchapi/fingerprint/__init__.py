"""Computes the fingerprints that `ir.fingerprint` defines."""
