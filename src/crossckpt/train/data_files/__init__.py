"""Training data as people save it: tables and numpy files."""
