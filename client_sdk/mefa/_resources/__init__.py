"""Typed views of the resources that a server stores."""
