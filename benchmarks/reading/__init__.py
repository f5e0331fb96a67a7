"""Our loader beside its peers and the physical limit. Run as `python -m benchmarks.reading`."""
