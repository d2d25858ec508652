"""The kernels of mHC."""
