"""What runs an `Op`: dispatch, autograd, compilers, meshes and the launch."""
