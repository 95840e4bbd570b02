"""Audits and traces, from a suspect's answers to a verdict and its report."""
