"""DJL model files (`name-0000.params`) and the sidecar that keeps their optimizer."""
