"""One reader for ROS 1 bags and rosbag2, whole or cut off. It never changes the source."""
