"""Exact tests, sequential testing and line-ups. This package needs only NumPy and SciPy."""
