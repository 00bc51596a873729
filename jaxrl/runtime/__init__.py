"""Devices, processes, signals and the compiler."""
