"""Holds the parts of the benchmarks that run with ROS 2 sourced."""
