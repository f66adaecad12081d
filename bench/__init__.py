"""Benchmarks and experiments. They run from a checkout, as `python -m bench.NAME`."""
