"""This package seals, registers, releases and deletes datasets."""
