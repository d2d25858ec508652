"""What kernels are composed of. Only `intrinsics` imports Pallas, so portable code shares these formulas."""
