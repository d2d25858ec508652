"""What kernels are composed of. All but `intrinsics` and `rms_norm` load without Pallas, so XLA shares the formulas."""
