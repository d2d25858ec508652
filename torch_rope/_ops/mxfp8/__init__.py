"""MXFP8: E4M3 codes, with one power-of-two scale for each block of 32."""
