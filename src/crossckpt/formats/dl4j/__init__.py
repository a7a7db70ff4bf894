"""Deeplearning4j model zips, as `ModelSerializer` writes them."""
