"""Model architectures on random weights: `python -m benchmarks.architectures --help`."""
