"""Pixels to patches, tokens and features."""
