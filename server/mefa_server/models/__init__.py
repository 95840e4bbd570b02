"""Defines the model families, and trains ensembles of reference models."""
