"""Queries a model over the gRPC API of the Open Inference Protocol."""
