"""The Triton back end. Only `sampler` and `trainer`, the ways in, can be imported without Triton."""
