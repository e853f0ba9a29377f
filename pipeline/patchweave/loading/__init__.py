"""Datasets to samples and training batches."""
