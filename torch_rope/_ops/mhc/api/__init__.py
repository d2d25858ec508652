"""The calls of `mhc`."""
