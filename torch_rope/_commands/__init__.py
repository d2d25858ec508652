"""What `python -m torch_rope` runs. The benchmarks time the same steps."""
