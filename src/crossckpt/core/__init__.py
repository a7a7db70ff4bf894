"""The neutral description of a training run. Knows no file format and no engine."""
