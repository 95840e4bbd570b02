"""Determines which rows of a new table are records that are already stored (record linkage)."""
