"""A single ONNX file: a source with no optimizer, and a weights-only target."""
