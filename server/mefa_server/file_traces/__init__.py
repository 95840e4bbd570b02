"""Traces a leaked file to the recipients whose copies it was made from."""
