"""Reads any bag: rosbag2 in MCAP or SQLite, and ROS 1."""
