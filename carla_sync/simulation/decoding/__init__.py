"""The one decoder from CARLA's raw data to ROS messages, whichever simulator made it."""
