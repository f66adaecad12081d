"""Every feature through every interface: `python -m bench.matrix`."""
