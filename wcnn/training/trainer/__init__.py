"""The Lightning Trainer of a stage: its callbacks, checkpoints and hardware."""
