"""Provides a reader for each upload format."""
