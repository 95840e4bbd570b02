"""Seeded fuzzing. A target takes a `random.Random`, and returns its outcome or fails."""
