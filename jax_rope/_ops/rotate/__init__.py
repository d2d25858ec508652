"""The rotation."""
