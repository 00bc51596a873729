"""Runs a policy in envs, on the device or from the host."""
