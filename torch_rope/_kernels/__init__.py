"""Triton kernels and their launchers. Only `tiling` can be imported without Triton."""
