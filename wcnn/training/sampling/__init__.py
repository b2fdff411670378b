"""Windows, batch sampling and augmentation."""
