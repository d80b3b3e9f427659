"""Measures how well a LiDAR's edges meet a camera's, and searches for the best correction."""
