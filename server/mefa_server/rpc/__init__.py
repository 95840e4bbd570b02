"""The gRPC layer: thin servicers that delegate to the services."""
