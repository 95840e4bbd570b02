"""The store: a SQL catalogue of resources, and their files."""
