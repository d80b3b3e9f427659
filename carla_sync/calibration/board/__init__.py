"""LiDAR to camera from views of a checkerboard."""
