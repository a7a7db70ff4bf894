"""The neutral bundle: a manifest, two safetensors files and an ONNX model."""
