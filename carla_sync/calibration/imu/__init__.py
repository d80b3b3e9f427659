"""LiDAR to IMU, and their time offset, from a drive."""
