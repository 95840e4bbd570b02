"""Entry points and administration of the server."""
