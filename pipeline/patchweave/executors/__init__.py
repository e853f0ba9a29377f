"""Where tasks run: in child processes, or on Ray."""
