"""Builds and steps envs that are written in Python, in this process or in others.

Nothing here imports JAX, so a worker starts fast and takes no share of a GPU.
"""
