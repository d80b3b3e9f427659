"""LiDAR sweeps, de-skewing and odometry."""
