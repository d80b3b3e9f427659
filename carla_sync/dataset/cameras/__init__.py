"""Handles camera intrinsics, rectification, and the projection of points into images."""
