"""Recorded episodes: our own dataset format, and the formats of other tools."""
