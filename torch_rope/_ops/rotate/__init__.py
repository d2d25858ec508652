"""The rotation by itself."""
