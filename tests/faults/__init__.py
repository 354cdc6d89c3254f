"""Programs that kill processes and cut links. They are too slow for CI: see `make kill-points` and `make link-cuts`."""
