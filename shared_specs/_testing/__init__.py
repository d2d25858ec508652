"""What the `check` command, the tests and the benchmarks share."""
