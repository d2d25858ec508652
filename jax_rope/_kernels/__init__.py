"""Pallas kernels for Mosaic GPU."""
