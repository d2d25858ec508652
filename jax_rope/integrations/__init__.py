"""A drop-in for `maxtext`."""
