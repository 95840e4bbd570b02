"""This package queries suspect models and converts their answers to predictions."""
