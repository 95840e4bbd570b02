"""The evaluation of Liu et al. (2022): `python -m benchmarks.paper`."""
