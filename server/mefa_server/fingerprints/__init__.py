"""Builds fingerprints, and loads them for audits."""
