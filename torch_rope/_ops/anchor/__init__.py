"""A way for a gradient to reach a value that was never stored."""
