"""RMS normalisation of each head and its rotation, in one pass."""
