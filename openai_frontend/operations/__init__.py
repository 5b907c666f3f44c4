"""Keys, limits, metrics, traces and logs."""
