"""Matches streams by timestamp, and measures their clocks and losses, in integer nanoseconds."""
