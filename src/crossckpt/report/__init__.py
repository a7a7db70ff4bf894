"""Pages and charts that stand alone: no script, and nothing fetched."""
