"""Implements privacy evaluation: private training, membership attacks and their metrics."""
