"""The kernels of the write and the shift."""
