"""The numba kernels. They take pointers and numbers only, and never allocate or raise.

That makes their machine code self-contained, so `compiled.py` can run it without importing numba.
"""
