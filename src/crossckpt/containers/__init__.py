"""File containers that several formats use."""
