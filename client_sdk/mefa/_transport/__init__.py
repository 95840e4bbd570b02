"""Connects the client to a local or remote server over gRPC."""
