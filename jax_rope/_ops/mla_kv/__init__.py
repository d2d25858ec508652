"""MLA's keys and values, from the output of their up-projection."""
