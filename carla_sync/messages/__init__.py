"""Converts arrays to serialised ROS 2 messages and back, without needing ROS."""
