"""QK-norm and the rotation in one pass."""
