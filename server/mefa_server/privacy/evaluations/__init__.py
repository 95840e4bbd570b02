"""Implements the requests, jobs and report of privacy evaluations."""
