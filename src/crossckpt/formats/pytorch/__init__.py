"""PyTorch checkpoints, read and written without importing torch."""
