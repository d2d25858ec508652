"""MLA's query, from the input of its up-projection."""
