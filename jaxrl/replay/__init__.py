"""Replay buffers, on the device."""
