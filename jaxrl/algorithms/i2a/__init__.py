"""Imagination-augmented agents."""
