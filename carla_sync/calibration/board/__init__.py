"""Calibrates a camera against a LiDAR from views of a checkerboard."""
