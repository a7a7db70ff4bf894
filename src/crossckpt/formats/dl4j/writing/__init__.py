"""A Checkpoint as DL4J's configuration and flat vectors."""
