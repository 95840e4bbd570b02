"""Converts text and photos to features for reference models. Only jobs load the encoders."""
