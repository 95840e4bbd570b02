"""Code that tests and benchmarks share."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
