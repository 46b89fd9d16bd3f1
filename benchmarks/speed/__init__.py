"""The comparison with other trainers: `python -m benchmarks.speed --help`."""
