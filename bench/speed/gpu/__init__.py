"""Everything on a GPU within 8 minutes, in order: tests, whole jobs, kernels, trainer, torch.compile."""
