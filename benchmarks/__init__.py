"""Timings beside a copy of the same bytes and the fastest peers. Run `python -m benchmarks` on a GPU."""

import os

# JAX shares the GPU with torch here.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
