"""Monitors, which audit a deployed model repeatedly within one `alpha`."""
