"""Learn the conditional distribution of a response, then sample it through fused kernels."""

__version__ = "0.1.0"
