"""Positions and shards of packed sequences."""
