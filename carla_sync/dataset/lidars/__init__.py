"""Loads and de-skews LiDAR sweeps, and estimates odometry from them."""
