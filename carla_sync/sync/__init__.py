"""Synchronises streams by timestamp, and measures their clocks and losses, in integer nanoseconds.
A stream is the messages of one topic, and a frame is one synchronised set of messages."""
