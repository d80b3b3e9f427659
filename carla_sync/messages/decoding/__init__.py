"""Any driver's messages, from ROS 1 or ROS 2, as arrays."""
