"""Models from outside JAX: ONNX files, PyTorch modules and plain functions."""
