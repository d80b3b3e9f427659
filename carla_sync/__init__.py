"""Time-aligned, lossless sensor recordings from CARLA, with or without ROS 2."""

__version__ = "0.2.0"
