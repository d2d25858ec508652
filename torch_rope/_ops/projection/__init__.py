"""MLA's query: its up-projection, rotation and quantisation."""
