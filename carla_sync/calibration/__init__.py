"""Intrinsics, extrinsics and time offsets, each with its uncertainty."""
