"""Units, workers and resuming."""
