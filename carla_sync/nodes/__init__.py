"""Holds the ROS 2 nodes, which are thin wrappers around the core, and helpers to launch them."""
