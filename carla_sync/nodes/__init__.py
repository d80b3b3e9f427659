"""The ROS 2 side: thin nodes around the core, and their launch."""
