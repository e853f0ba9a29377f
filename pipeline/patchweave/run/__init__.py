"""Units, receipts and resuming."""
