"""The sync node, which aligns sensors to the LiDAR's timestamps."""
