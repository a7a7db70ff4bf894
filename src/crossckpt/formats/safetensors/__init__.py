"""A single safetensors file: a weights-only target."""
