"""Budgets and samples, for people to look at."""
