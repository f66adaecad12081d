"""Benchmarks, run from a checkout as `python -m bench GROUP NAME ...`. See README.md."""
