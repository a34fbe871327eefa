"""ONNX classifiers. onnxruntime scores them, and the same graph in JAX gives their gradients."""

from fbua_jax.models.external.onnx.metadata import description
from fbua_jax.models.external.onnx.opening import open_onnx

__all__ = ["description", "open_onnx"]
