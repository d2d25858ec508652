"""MXFP8 quantisation."""
