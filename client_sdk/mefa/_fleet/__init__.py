"""Runs the monitors of a fleet file, for `mefa monitor`."""
