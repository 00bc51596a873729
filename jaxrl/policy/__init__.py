"""A trained policy, which acts on raw observations without its env."""
