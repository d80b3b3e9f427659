"""Writes a run as a rosbag2 bag with a sidecar file, and recovers a run that was cut off."""
