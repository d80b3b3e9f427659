"""Arrays to serialised ROS 2 messages and back, with no ROS installed."""
