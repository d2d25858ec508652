"""The steps of mHC."""
