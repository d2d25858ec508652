"""The kernels of mHC. All their tensors are contiguous, with one dimension of tokens."""
