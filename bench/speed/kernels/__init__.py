"""The fused kernels beside torch, torch.compile and ONNX Runtime on the same network."""
