"""Writing a run as rosbag2 with a sidecar, and recovering one that was cut off."""
