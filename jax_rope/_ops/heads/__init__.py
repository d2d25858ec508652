"""Taking each head through its steps, such as a norm and the rotation, in one pass."""
