"""A single safetensors file: weights only."""
