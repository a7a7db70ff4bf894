"""The YAML form of a network: typed by users for --arch, and written beside a file that has no network."""
