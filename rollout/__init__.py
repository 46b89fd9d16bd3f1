"""Sampling: a continuous-batching engine, its scheduler, and the source of a run's episodes."""
