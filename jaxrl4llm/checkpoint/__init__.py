"""What a run keeps on disk: its folder, its logs and its Orbax checkpoints."""
