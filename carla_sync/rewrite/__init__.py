"""Copies a bag with its transforms, intrinsics, LiDAR beams and stamps corrected."""
