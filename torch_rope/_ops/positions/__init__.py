"""Each token's position, in packed sequences and under context parallelism."""
