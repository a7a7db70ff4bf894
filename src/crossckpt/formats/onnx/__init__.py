"""A single ONNX file for inference: a weights-only target."""
