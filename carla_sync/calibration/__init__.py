"""Calibrates intrinsics, extrinsics and time offsets, and gives the uncertainty of each."""
