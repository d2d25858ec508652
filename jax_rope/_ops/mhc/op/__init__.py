"""The Ops of mHC."""
