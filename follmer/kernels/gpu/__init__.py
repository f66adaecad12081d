"""The Triton back end. `sampler.gpu_sampler` is the way in, and the only module safe to import anywhere."""
