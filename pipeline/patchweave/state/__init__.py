"""What was built from what, and what a build must do next."""
