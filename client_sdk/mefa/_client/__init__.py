"""Implements the client's methods, grouped by feature."""
