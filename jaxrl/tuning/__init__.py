"""Searches for good settings with Optuna, and trains the trials as populations."""
