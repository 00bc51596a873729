"""Replay buffers that live on the device."""
