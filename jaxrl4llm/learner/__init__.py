"""Turns a `Batch` into new weights, with pure jitted steps."""
