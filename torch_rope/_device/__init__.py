"""What kernels are composed of. Only `tiling` can be imported without Triton."""
