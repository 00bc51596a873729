"""The one training trainer, and what surrounds it."""
