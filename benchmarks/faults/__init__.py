"""Kills and outages at random moments, under every kind of work."""
