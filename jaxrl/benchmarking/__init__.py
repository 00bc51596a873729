"""Benchmarks: an ordinary run for each algorithm and env, shared among cores, GPUs and machines."""
