"""ONNX graphs of a model, and a thin wrapper that runs them."""
