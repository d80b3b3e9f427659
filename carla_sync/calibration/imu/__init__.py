"""Calibrates the transform and the time offset between a LiDAR and an IMU, from a drive."""
