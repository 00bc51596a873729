"""The one training driver, and what surrounds it."""
