"""Reads headers into facts, and carries out plans as pixels."""
