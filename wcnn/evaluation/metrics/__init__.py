"""Detection and diagnosis metrics."""
