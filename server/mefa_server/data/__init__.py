"""Reads uploaded files, writes downloads, and encodes records for the reference models."""
