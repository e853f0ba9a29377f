"""Runs tasks, in our own child processes or on Ray, without knowing what they do."""
