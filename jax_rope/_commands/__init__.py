"""What `python -m jax_rope` runs."""
