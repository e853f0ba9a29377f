"""What a dataset keeps of each item: one class for each store."""
