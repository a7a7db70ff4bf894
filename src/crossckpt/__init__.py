"""Move a training run between frameworks, and resume it."""
