"""The kernels of mHC. All their tensors are contiguous and aligned, with one dimension of tokens."""
