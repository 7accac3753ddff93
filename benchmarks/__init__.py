"""Times the ops against their peers and against a copy. Run `python -m benchmarks --help`."""
