"""This package converts records to a model's input tensors, and its outputs to answers."""
