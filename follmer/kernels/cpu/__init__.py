"""The CPU back end. `source/` holds the numba kernels; the modules here load and launch them."""
