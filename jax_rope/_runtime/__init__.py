"""`Op`, and all that is derived from one. Nothing here knows a particular operation."""
