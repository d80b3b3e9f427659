"""Writes a run as a rosbag2 bag with a metadata.json (its sidecar), and recovers a run that was cut
off."""
