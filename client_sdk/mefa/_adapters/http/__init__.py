"""This package queries suspects behind an HTTP API."""
