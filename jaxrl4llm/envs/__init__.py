"""Environments with GEM's `reset` and `step`, and what they are built from."""
