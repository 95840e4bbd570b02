"""Converts the owner's data to uploads, and downloaded records back to the owner's format."""
