"""Other people's detectors: ONNX files, PyTorch modules and functions."""
